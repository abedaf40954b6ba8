"""The checks that several operations share."""

import torch

from ._pages import MAX_PAGE_TOKENS, SCALE_BYTES, UNQUANTIZED_DTYPES, check_page, page_size_of
from ._runtime.checks import check_int, check_tensor, check_word_aligned, is_traced


def _by_token(width: int) -> list[list[int | str]]:
    return [["pages", "page_size", width], ["pages", "page_size", 1, width]]


def check_cache(name: str, cache: torch.Tensor, head_dim: int) -> None:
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
    check_page(page_size_of(cache, head_dim), head_dim)
    contiguous = cache.stride(-1) == 1 and (cache.ndim == 2 or cache.shape[1] == 1 or cache.stride(1) == token_bytes)
    if (not contiguous and cache.shape[0]) or (cache.stride(0) % SCALE_BYTES and cache.shape[0] > 1):
        raise ValueError(
            f"{name} must have contiguous pages a multiple of 4 bytes apart, got strides {list(cache.stride())}"
        )
    check_word_aligned(name, cache)


def check_unquantized_cache(name: str, cache: torch.Tensor, head_dim: int) -> None:
    check_int("head_dim", head_dim, 1)
    check_tensor(name, cache, *_by_token(head_dim), dtypes=UNQUANTIZED_DTYPES)
    if not 0 < cache.shape[1] <= MAX_PAGE_TOKENS:
        raise ValueError(f"{name} must have pages of 1 to {MAX_PAGE_TOKENS} tokens, got shape {list(cache.shape)}")
