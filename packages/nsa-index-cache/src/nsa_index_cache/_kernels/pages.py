"""Addresses within the cache, for the kernels that write it and read it."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._layout import page_size_of
from .._runtime.launch import power_of_two_above

MAX_COLUMNS = 512
MAX_TOKENS = 512


def tile_arguments(head_dim: int, tile_elements: int) -> dict[str, Any]:
    """A tile of `TOKENS` keys by `COLUMNS` values."""
    columns = min(power_of_two_above(head_dim), MAX_COLUMNS)
    return {"HEAD_DIM": head_dim, "TOKENS": min(tile_elements // columns, MAX_TOKENS), "COLUMNS": columns}


def layout_arguments(cache: torch.Tensor, head_dim: int) -> dict[str, Any]:
    return {
        "num_pages": len(cache),
        # A constant, because Triton would not see that a stride such as 132 is a multiple of 4.
        "PAGE_STRIDE": cache.stride(0) if len(cache) > 1 else 0,
        "PAGE_SIZE": page_size_of(cache, head_dim),
        "HEAD_DIM": head_dim,
    }


def page_arguments(cache: torch.Tensor, head_dim: int, tile_elements: int) -> dict[str, Any]:
    """The cache's layout, and a tile."""
    return layout_arguments(cache, head_dim) | tile_arguments(head_dim, tile_elements)


@triton.jit
def locate(cache_ptr, page, offset, PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Pointers to the first byte of each token's key, and to its scale."""
    page_ptr = cache_ptr + page.to(tl.int64) * PAGE_STRIDE
    offset = offset.to(tl.int32)
    scale_ptr = (page_ptr + PAGE_SIZE * HEAD_DIM).to(tl.pointer_type(tl.float32)) + offset
    return page_ptr + offset * HEAD_DIM, scale_ptr


@triton.jit
def locate_slots(
    cache_ptr, slot, num_pages, skip_slot, PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """`locate` each slot, and say which are not padding."""
    key_ptr, scale_ptr = locate(cache_ptr, slot // PAGE_SIZE, slot % PAGE_SIZE, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)
    return key_ptr, scale_ptr, (slot >= 0) & (slot // PAGE_SIZE < num_pages) & (slot != skip_slot)
