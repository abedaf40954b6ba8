"""The bytes of a page: `page_size * head_dim` of fp8 keys, then `page_size` little-endian float32 scales."""

import torch

from ._runtime.checks import check_int, check_tensor, check_word_aligned, is_traced

KEY_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
UNQUANTIZED_DTYPES = (torch.float16, torch.bfloat16)  # of keys that are only scored, and have no scales
SCALE_BYTES = 4
MAX_PAGE_BYTES = MAX_PAGE_TOKENS = 2**30


def _check_page(page_size: int, head_dim: int) -> None:
    if page_size * head_dim % SCALE_BYTES:
        raise ValueError(
            f"page_size * head_dim must be a multiple of 4 for the scales to be aligned, got {page_size} * {head_dim}"
        )
    if page_size * (head_dim + SCALE_BYTES) > MAX_PAGE_BYTES:
        raise ValueError(f"a page must be at most {MAX_PAGE_BYTES} bytes, got {page_size} * ({head_dim} + 4)")


def allocate(
    num_pages: int, *, page_size: int = 64, head_dim: int = 128, device: torch.device | str | int | None = None
) -> torch.Tensor:
    """Make a cache that is filled with zeros.

    Args:
        num_pages: how many pages it has.
        page_size: how many tokens a page holds. `page_size * head_dim` must be a multiple of 4.
        head_dim: the width of a key.
        device: where to put the cache. By default, torch's default device.

    Returns:
        The cache, uint8 `[num_pages, page_size * (head_dim + 4)]`.
    """
    check_int("num_pages", num_pages, 0)
    check_int("page_size", page_size, 1)
    check_int("head_dim", head_dim, 1)
    _check_page(page_size, head_dim)
    return torch.zeros(num_pages, page_size * (head_dim + SCALE_BYTES), dtype=torch.uint8, device=device)


def page_size_of(cache: torch.Tensor, head_dim: int) -> int:
    return cache.shape[1] if cache.ndim > 2 else cache.shape[1] // (head_dim + SCALE_BYTES)


def _by_token(width: int) -> list[list[int | str]]:
    return [["pages", "page_size", width], ["pages", "page_size", 1, width]]


def check_cache(cache: torch.Tensor, head_dim: int, name: str = "cache") -> None:
    check_int("head_dim", head_dim, 1)
    token_bytes = head_dim + SCALE_BYTES
    check_tensor(name, cache, ["pages", f"page_size * {token_bytes}"], *_by_token(token_bytes), dtypes=[torch.uint8])
    if is_traced(head_dim):
        return
    if cache.shape[1] == 0 or (cache.ndim == 2 and cache.shape[1] % token_bytes):
        raise ValueError(
            f"{name} must have pages of one or more tokens, each of {token_bytes} bytes for head_dim={head_dim}, "
            f"got shape {list(cache.shape)}"
        )
    _check_page(page_size_of(cache, head_dim), head_dim)
    contiguous = cache.stride(-1) == 1 and (cache.ndim == 2 or cache.shape[1] == 1 or cache.stride(1) == token_bytes)
    if (not contiguous and cache.shape[0]) or (cache.stride(0) % SCALE_BYTES and cache.shape[0] > 1):
        raise ValueError(
            f"{name} must have contiguous pages a multiple of 4 bytes apart, got strides {list(cache.stride())}"
        )
    check_word_aligned(name, cache)


def check_unquantized_cache(cache: torch.Tensor, head_dim: int) -> None:
    check_int("head_dim", head_dim, 1)
    check_tensor("cache", cache, *_by_token(head_dim), dtypes=UNQUANTIZED_DTYPES)
    if not 0 < cache.shape[1] <= MAX_PAGE_TOKENS:
        raise ValueError(f"cache must have pages of 1 to {MAX_PAGE_TOKENS} tokens, got shape {list(cache.shape)}")
