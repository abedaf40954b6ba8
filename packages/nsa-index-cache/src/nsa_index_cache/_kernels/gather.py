"""Copy the key and scale of each packed token out of its page."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import find_owner, is_real, wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, strides_of
from .pages import locate, page_arguments

TILE_BYTES = 16384  # on an H100, 8,192 take 7% longer for 131,072 tokens
NUM_WARPS = 4


@triton.jit
def _nearby_requests(cu_seqlens_ptr, stride, num_requests, first_token, last_token):
    """A range of requests that holds the owners of these tokens. One wide read saves five dependent ones."""
    step = tl.cdiv(num_requests, 32).to(tl.int64)
    probe = tl.arange(0, 32) * step
    exists = probe < num_requests
    start = tl.load(cu_seqlens_ptr + probe * stride, mask=exists)
    low = tl.maximum(tl.sum((exists & (start <= first_token)).to(tl.int32)) - 1, 0) * step
    high = tl.minimum(tl.sum((exists & (start <= last_token)).to(tl.int32)) * step, num_requests)
    return low, (high - low).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "num_pages", "num_requests", "table_width", "table_row_stride"])
def index_gather_kernel(
    cache_ptr, table_ptr, cu_seqlens_ptr, keys_ptr, scales_ptr, tokens, num_pages, num_requests, table_width,
    table_row_stride, table_column_stride, cu_seqlens_stride, keys_strides, scales_stride,
    PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    first_token = tl.program_id(0).to(tl.int64) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    exists = token < tokens
    if cu_seqlens_ptr is None:
        position, listed = token, exists
        entry = position // PAGE_SIZE * table_column_stride
    else:
        last_token = first_token + TOKENS - 1
        low, count = _nearby_requests(cu_seqlens_ptr, cu_seqlens_stride, num_requests, first_token, last_token)
        nearby_ptr = cu_seqlens_ptr + low * cu_seqlens_stride
        request, start, owned = find_owner(nearby_ptr, cu_seqlens_stride, count, token, tokens)
        position = token - start
        listed = owned & (position // PAGE_SIZE < table_width)
        entry = (low + request) * table_row_stride + position // PAGE_SIZE * table_column_stride
    page = tl.load(table_ptr + entry, mask=listed, other=-1)
    real = is_real(page, num_pages, -1)
    key_ptr, scale_ptr = locate(cache_ptr, page, position % PAGE_SIZE, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)

    if scales_ptr is not None:  # read first and written last, so that it overlaps the keys
        scale = tl.load(scale_ptr, mask=real, other=0.0)
    if keys_ptr is not None:
        for first in range(0, HEAD_DIM, COLUMNS):
            column = (first + tl.arange(0, COLUMNS))[None, :]
            key = tl.load(key_ptr[:, None] + column, mask=real[:, None] & (column < HEAD_DIM), other=0)
            target = token[:, None] * keys_strides[0] + column.to(tl.int64) * keys_strides[1]
            tl.store(keys_ptr + target, key, mask=exists[:, None] & (column < HEAD_DIM))
    if scales_ptr is not None:
        tl.store(scales_ptr + token * scales_stride, scale, mask=exists)


def plan_gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    num_tokens: int,
    head_dim: int,
    dtype: torch.dtype,
    out: Sequence[torch.Tensor | None],
) -> Launch:
    layout = page_arguments(cache, head_dim, TILE_BYTES)
    return Launch(
        index_gather_kernel,
        ceil_div(num_tokens, layout["TOKENS"]),
        view_as={"keys_ptr": tl.uint8},
        tokens=num_tokens,
        num_requests=1 if cu_seqlens is None else len(cu_seqlens) - 1,
        table_width=page_table.shape[-1],
        table_row_stride=page_table.stride(0),
        table_column_stride=page_table.stride(-1),
        cu_seqlens_stride=strides_of(cu_seqlens, 1)[0],
        keys_strides=strides_of(out[0], 2),
        scales_stride=strides_of(out[1], 1)[0],
        num_warps=NUM_WARPS,
        **layout,
    )
