"""`out[query, rank] = slots[query, j]`, where `rank` counts the valid slots before j. The rest is -1.

The slots are given, or looked up on the way.
"""

import torch
import triton
import triton.language as tl

from .._compact import compact_op, lookup_compact_op
from .._runtime.device_functions import load_entry, matrix, runtime_range, vector, wait_for_earlier_kernels
from .._runtime.device_tables import table_group
from .._runtime.plan import Launch
from .lookup import page_of, slots_in_row, slots_in_workspace, workspace_group
from .tiles import compact_tile


@triton.jit
def _load_tile(rows, query, column, k):
    source = query * rows.row_stride + column.to(tl.int64) * rows.column_stride
    return tl.load(rows.ptr + source, mask=column < k, other=-1)


@triton.jit
def _place(slot, query, column, count, k, out):
    """Write a tile of a row that has `count` valid slots before it, and return the count after it."""
    valid = (slot >= 0).to(tl.int32)
    if out is not None:
        # Padding fills the row from its end, so each place is written once, with no need to know the final count.
        rank = count + tl.cumsum(valid, 0) - valid
        place = tl.where(slot >= 0, rank, k - 1 - (column - rank))
        row_ptr = out.ptr + query * out.row_stride
        tl.store(row_ptr + place.to(tl.int64) * out.column_stride, tl.maximum(slot, -1), mask=column < k)
    return count + tl.sum(valid)


@triton.jit
def compact_kernel(slots, out, counts, k, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    count = 0
    for first in runtime_range(0, k, TILE):
        column = first + tl.arange(0, TILE)
        count = _place(_load_tile(slots, query, column, k), query, column, count, k, out)
    if counts is not None:
        tl.store(counts.ptr + query * counts.stride, count)


@triton.jit
def lookup_compact_kernel(
    table, positions, out, counts, k, workspace, PAGE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    row = load_entry(table.rows, query)
    has_row = (row >= 0) & (row < table.height)
    if workspace is not None:
        request = load_entry(workspace.requests, query)
    count = 0
    for first in runtime_range(0, k, TILE):
        column = first + tl.arange(0, TILE)
        position = _load_tile(positions, query, column, k)
        if workspace is not None and request >= 0:
            slot = slots_in_workspace(position, workspace, request, table, PAGE)
        else:
            slot = slots_in_row(position, table, row.to(tl.int64), has_row, PAGE)
        count = _place(slot, query, column, count, k, out)
    tl.store(counts.ptr + query * counts.stride, count)


@compact_op.plan
def plan_compact(slots: torch.Tensor, compacted: torch.Tensor | None, counts: torch.Tensor | None) -> Launch:
    queries, k = slots.shape
    tile, warps = compact_tile(queries, k)
    return Launch(
        compact_kernel,
        queries,
        slots=matrix(slots),
        out=matrix(compacted),
        counts=vector(counts),
        k=k,
        TILE=tile,
        num_warps=warps,
    )


@lookup_compact_op.plan
def plan_lookup_compact(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    workspace_requests: torch.Tensor | None,
    workspace_starts: torch.Tensor | None,
    compacted: torch.Tensor,
    counts: torch.Tensor,
) -> Launch:
    queries, k = indices.shape
    tile, warps = compact_tile(queries, k)
    return Launch(
        lookup_compact_kernel,
        queries,
        table=table_group(page_table, None, rows),
        positions=matrix(indices),
        out=matrix(compacted),
        counts=vector(counts),
        k=k,
        workspace=workspace_group(workspace_requests, workspace_starts),
        PAGE=page_of(page_size, page_stride),
        TILE=tile,
        num_warps=warps,
    )
