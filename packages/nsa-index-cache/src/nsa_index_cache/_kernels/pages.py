"""Addresses within the cache, for the kernels that write it and read it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._pages import page_size_of
from .._runtime.plan import Unspecialized


class IndexCache(NamedTuple):
    ptr: Any
    num_pages: Unspecialized
    PAGE_STRIDE: int  # a constant, because Triton would not see that a stride such as 132 is a multiple of 4
    PAGE_SIZE: int
    HEAD_DIM: int
    STRIDED: bool = False  # tells it from the `StridedKeys` that `scores` may take in its place


def cache_group(cache: torch.Tensor, head_dim: int) -> IndexCache:
    page_stride = cache.stride(0) if cache.stride(0) % 4 == 0 else 0  # only a lone page may have another
    return IndexCache(cache, cache.shape[0], page_stride, page_size_of(cache, head_dim), head_dim)


@triton.jit
def locate(cache, page, offset):
    """Pointers to the first byte of each token's key, and to its scale."""
    page_ptr = cache.ptr + page.to(tl.int64) * cache.PAGE_STRIDE
    offset = offset.to(tl.int32)
    scale_ptr = (page_ptr + cache.PAGE_SIZE * cache.HEAD_DIM).to(tl.pointer_type(tl.float32)) + offset
    return page_ptr + offset * cache.HEAD_DIM, scale_ptr


@triton.jit
def locate_slots(cache, slot, skip_slot):
    """`locate` each slot, and say which are not padding."""
    key_ptr, scale_ptr = locate(cache, slot // cache.PAGE_SIZE, slot % cache.PAGE_SIZE)
    return key_ptr, scale_ptr, (slot >= 0) & (slot // cache.PAGE_SIZE < cache.num_pages) & (slot != skip_slot)
