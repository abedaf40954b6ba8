"""The bytes of a page: `page_size * head_dim` of fp8 keys, then `page_size` little-endian float32 scales."""

import torch

from ._runtime.checks import check_int

KEY_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
UNQUANTIZED_DTYPES = (torch.float16, torch.bfloat16)  # of keys that are only scored, and have no scales
SCALE_BYTES = 4
MAX_PAGE_BYTES = MAX_PAGE_TOKENS = 2**30


def check_page(page_size: int, head_dim: int) -> None:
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
    check_page(page_size, head_dim)
    return torch.zeros(num_pages, page_size * (head_dim + SCALE_BYTES), dtype=torch.uint8, device=device)


def page_size_of(cache: torch.Tensor, head_dim: int) -> int:
    return cache.shape[1] if cache.ndim > 2 else cache.shape[1] // (head_dim + SCALE_BYTES)
