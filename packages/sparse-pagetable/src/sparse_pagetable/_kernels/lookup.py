"""`out[query, j] = table[row, p // PAGE_SIZE] * PAGE_STRIDE + p % PAGE_SIZE`, where `p = indices[query, j]`."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.device_tables import TABLE_SIZES, find_row, table_arguments
from .._runtime.launch import Launch, ceil_div, strides_of

TILE = 1024  # on an H100, 4 positions a thread instead of 8 take 10% longer on pages of 1
NUM_WARPS = 4
NARROW_TILE = 256
WIDE_K = 128
STAGED_WIDTH = 2048  # decode rows up to this wide are read whole, which takes 8 to 16% less time on an H100


@triton.jit
def slot_in_page(page, position, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr):
    """Each position's int32 slot, given its page. It is -1 for a negative page, and where int32 cannot hold it."""
    INT32_MAX: tl.constexpr = 2**31 - 1
    # Two comparisons keep the slot within int32 without 64-bit arithmetic.
    first_slot, offset = page.to(tl.int32) * PAGE_STRIDE, (position % PAGE_SIZE).to(tl.int32)
    real = (page >= 0) & (page <= INT32_MAX // PAGE_STRIDE) & (offset <= INT32_MAX - first_slot)
    return tl.where(real, first_slot + offset, -1)


@triton.jit
def slots_in_row(position, row_ptr, row_width, column_stride, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr):
    """Each position's slot by one row of the table, or -1."""
    listed = (position >= 0) & (position // PAGE_SIZE < row_width)
    page = tl.load(row_ptr + (position // PAGE_SIZE).to(tl.int64) * column_stride, mask=listed, other=-1)
    return slot_in_page(page, position, PAGE_SIZE, PAGE_STRIDE)


@triton.jit(do_not_specialize=TABLE_SIZES)
def lookup_kernel(
    table_ptr, indices_ptr, cu_seqlens_ptr, rows_ptr, lengths_ptr, out_ptr, queries, k, num_requests, table_rows,
    table_width, table_row_stride, table_column_stride, indices_strides, cu_seqlens_stride, rows_stride,
    lengths_stride, out_strides, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    WIDE: tl.constexpr, STAGED: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    # Tiles are one-dimensional: with two, Triton passes the positions through shared memory to reach the table.
    if WIDE:  # a tile lies within one query, whose row is then found once
        column_tiles = (k - 1) // TILE + 1
        query = (tl.program_id(0) // column_tiles).to(tl.int64)
        column = (tl.program_id(0) % column_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
        exists = column < k
    else:
        element = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
        query, column = element // k, element % k
        exists = query < queries
    source = query * indices_strides[0] + column * indices_strides[1]
    # Positions are read once, and the table many times, so they should not push it out of the caches.
    position = tl.load(indices_ptr + source, mask=exists, other=-1, eviction_policy="evict_first")

    row, has_row = find_row(
        query, queries, cu_seqlens_ptr, cu_seqlens_stride, num_requests, rows_ptr, rows_stride, table_rows
    )
    row_ptr = table_ptr + row * table_row_stride
    row_width = tl.where(has_row, table_width, 0)
    listed = (position >= 0) & (position // PAGE_SIZE < row_width)
    if lengths_ptr is not None:
        listed &= position < tl.load(lengths_ptr + query * lengths_stride, mask=query < queries, other=0)
    if STAGED:
        # Reading the whole row need not wait for the positions, and shared memory serves scattered reads faster.
        entry = tl.arange(0, STAGED)
        pages = tl.load(row_ptr + entry.to(tl.int64) * table_column_stride, mask=entry < row_width)
        page = tl.where(listed, tl.gather(pages, tl.where(listed, position // PAGE_SIZE, 0).to(tl.int32), 0), -1)
    else:
        page = tl.load(row_ptr + (position // PAGE_SIZE).to(tl.int64) * table_column_stride, mask=listed, other=-1)

    slot = slot_in_page(page, position, PAGE_SIZE, PAGE_STRIDE)
    tl.store(out_ptr + query * out_strides[0] + column * out_strides[1], slot, mask=exists, cache_modifier=".cs")


def plan_lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    lengths: torch.Tensor | None,
    page_size: int,
    page_stride: int | None,
    out: torch.Tensor,
) -> Launch:
    queries, k = indices.shape
    wide = k >= WIDE_K
    # In prefill, a row is already cached for all but the first of its queries.
    staged = wide and cu_seqlens is None and page_table.shape[1] <= STAGED_WIDTH
    return Launch(
        lookup_kernel,
        queries * ceil_div(k, TILE) if wide else ceil_div(queries * k, NARROW_TILE),
        k=k,
        indices_strides=indices.stride(),
        lengths_stride=strides_of(lengths, 1)[0],
        out_strides=out.stride(),
        PAGE_SIZE=page_size,
        PAGE_STRIDE=page_stride or page_size,
        WIDE=wide,
        STAGED=STAGED_WIDTH if staged else 0,
        TILE=TILE if wide else NARROW_TILE,
        num_warps=NUM_WARPS,
        **table_arguments(queries, page_table, cu_seqlens, rows),
    )
