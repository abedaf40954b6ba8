"""`out[query, rank] = slots[query, j]`, where `rank` counts the valid slots before j. The rest is -1.

The slots are given, or looked up on the way.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch, strides_of
from .lookup import slots_in_row

NARROW_TILE = 256
TILE = 1024  # on an H200, 2,048 take 15% longer for 16,384 rows
FEW_QUERIES = 512  # which leave the GPU idle, so that one wider step through a row is faster than two
SLOTS_PER_WARP = 256  # half or twice as many take 5 to 16% longer


@triton.jit
def _place(slot, column, count, k, row_ptr, stride):
    """Write a tile of a row that has `count` valid slots before it, and return the count after it."""
    valid = (slot >= 0).to(tl.int32)
    if row_ptr is not None:
        # Padding fills the row from its end, so each place is written once, with no need to know the final count.
        rank = count + tl.cumsum(valid, 0) - valid
        place = tl.where(slot >= 0, rank, k - 1 - (column - rank))
        tl.store(row_ptr + place.to(tl.int64) * stride, tl.maximum(slot, -1), mask=column < k)
    return count + tl.sum(valid)


@triton.jit
def compact_kernel(
    slots_ptr, out_ptr, counts_ptr, k, slots_strides, out_strides, counts_stride, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    if out_ptr is not None:
        out_ptr += query * out_strides[0]
    count, first = 0, 0
    while first < k:
        column = first + tl.arange(0, TILE)
        source = query * slots_strides[0] + column.to(tl.int64) * slots_strides[1]
        slot = tl.load(slots_ptr + source, mask=column < k, other=-1)
        count = _place(slot, column, count, k, out_ptr, out_strides[1])
        first += TILE
    if counts_ptr is not None:
        tl.store(counts_ptr + query * counts_stride, count)


@triton.jit(do_not_specialize=["table_rows", "table_width", "table_row_stride"])
def lookup_compact_kernel(
    table_ptr, indices_ptr, rows_ptr, out_ptr, counts_ptr, k, table_rows, table_width, table_row_stride,
    table_column_stride, indices_strides, rows_stride, out_strides, counts_stride, PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + query * rows_stride)
    row_ptr = table_ptr + row.to(tl.int64) * table_row_stride
    row_width = tl.where((row >= 0) & (row < table_rows), table_width, 0)
    count, first = 0, 0
    while first < k:
        column = first + tl.arange(0, TILE)
        source = query * indices_strides[0] + column.to(tl.int64) * indices_strides[1]
        position = tl.load(indices_ptr + source, mask=column < k, other=-1)
        slot = slots_in_row(position, row_ptr, row_width, table_column_stride, PAGE_SIZE, PAGE_STRIDE)
        count = _place(slot, column, count, k, out_ptr + query * out_strides[0], out_strides[1])
        first += TILE
    tl.store(counts_ptr + query * counts_stride, count)


def _row_arguments(queries: int, k: int, out: Sequence[torch.Tensor | None]) -> dict[str, Any]:
    tile = NARROW_TILE if k <= NARROW_TILE else 2 * TILE if queries <= FEW_QUERIES else TILE
    return {
        "k": k,
        "out_strides": strides_of(out[0], 2),
        "counts_stride": strides_of(out[1], 1)[0],
        "TILE": tile,
        "num_warps": tile // SLOTS_PER_WARP,
    }


def plan_compact(slots: torch.Tensor, out: Sequence[torch.Tensor | None]) -> Launch:
    queries, k = slots.shape
    return Launch(compact_kernel, queries, slots_strides=slots.stride(), **_row_arguments(queries, k, out))


def plan_lookup_compact(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    out: Sequence[torch.Tensor],
) -> Launch:
    queries, k = indices.shape
    return Launch(
        lookup_compact_kernel,
        queries,
        table_rows=page_table.shape[0],
        table_width=page_table.shape[1],
        table_row_stride=page_table.stride(0),
        table_column_stride=page_table.stride(1),
        indices_strides=indices.stride(),
        rows_stride=rows.stride(0),
        PAGE_SIZE=page_size,
        PAGE_STRIDE=page_stride or page_size,
        **_row_arguments(queries, k, out),
    )
