"""The keys that are scored: an `IndexCache`, or ordinary tensors that are described as one."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._pages import KEY_DTYPES
from ..._runtime.plan import Unspecialized, pointer
from ..pages import locate


class StridedKeys(NamedTuple):
    """Unquantised pages, or unpaged keys. Each of the latter is a page of its own, and may have a scale."""

    ptr: Any
    num_pages: Unspecialized
    page_stride: int
    key_stride: int
    dim_stride: int
    scales_ptr: Unspecialized
    scale_stride: int
    PAGE_SIZE: int
    HEAD_DIM: int
    STRIDED: bool = True


def operand_pointer(tensor: torch.Tensor) -> Any:
    return pointer(tensor, tl.uint8 if tensor.dtype in KEY_DTYPES else None)


def strided_keys(keys: torch.Tensor, scales: torch.Tensor | None = None) -> StridedKeys:
    paged = keys.ndim > 2
    return StridedKeys(
        ptr=operand_pointer(keys),
        num_pages=keys.shape[0],
        page_stride=keys.stride(0),
        key_stride=keys.stride(1) if paged else 0,
        dim_stride=keys.stride(-1),
        scales_ptr=scales,
        scale_stride=0 if scales is None else scales.stride(0),
        PAGE_SIZE=keys.shape[1] if paged else 1,
        HEAD_DIM=keys.shape[-1],
    )


@triton.jit
def count_unpaged_keys(cache, first_key, most):
    """How many there are from `first_key` on, which is padding if it is negative."""
    return tl.where(first_key >= 0, tl.minimum(tl.maximum(cache.num_pages - first_key, 0), most), 0).to(tl.int32)


@triton.jit
def load_keys(cache, page, offset, real, column):
    """A tile of keys, and their scales."""
    exists = real[:, None] & (column < cache.HEAD_DIM)
    if cache.STRIDED:
        page = page.to(tl.int64)
        key_ptr = cache.ptr + page * cache.page_stride + offset.to(tl.int64) * cache.key_stride
        keys = tl.load(key_ptr[:, None] + column.to(tl.int64) * cache.dim_stride, mask=exists, other=0.0)
        if cache.scales_ptr is None:
            scale = tl.full(real.shape, 1, tl.float32)
        else:
            scale = tl.load(cache.scales_ptr + page * cache.scale_stride, mask=real, other=0)
    else:
        key_ptr, scale_ptr = locate(cache, page, offset)
        keys = tl.load(key_ptr[:, None] + column, mask=exists, other=0)
        scale = tl.load(scale_ptr, mask=real, other=0)
    return keys, scale
