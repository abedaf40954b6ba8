"""`out[query, j] = table[row, p // page_size] * page_stride + p % page_size`, where `p = positions[query, j]`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._lookup import lookup_op, workspace_lookup_op
from .._runtime.device_functions import Indices, indices_group, load_entry, matrix, wait_for_earlier_kernels
from .._runtime.device_tables import find_row, table_group
from .._runtime.plan import Launch, Unspecialized
from .._runtime.sizes import ceil_div
from .tiles import LOOKUP_WARPS, lookup_tile


class Page(NamedTuple):
    size: int
    stride: int  # slots from one page to the next


class Workspace(NamedTuple):
    """See `workspace_lookup_op`."""

    requests: Indices
    starts: Indices
    num_requests: Unspecialized


def workspace_group(requests: torch.Tensor | None, starts: torch.Tensor | None) -> Workspace | None:
    if requests is None or starts is None:
        return None
    return Workspace(Indices(requests, requests.stride(0)), Indices(starts, starts.stride(0)), starts.shape[0])


def page_of(page_size: int, page_stride: int | None) -> Page:
    return Page(page_size, page_stride or page_size)


@triton.jit
def slot_in_page(page, position, PAGE: tl.constexpr):
    """Each position's int32 slot, given its page. It is -1 for a negative page, and where int32 cannot hold it."""
    INT32_MAX: tl.constexpr = 2**31 - 1
    # Two comparisons keep the slot within int32 without 64-bit arithmetic.
    first_slot, offset = page.to(tl.int32) * PAGE.stride, (position % PAGE.size).to(tl.int32)
    real = (page >= 0) & (page <= INT32_MAX // PAGE.stride) & (offset <= INT32_MAX - first_slot)
    return tl.where(real, first_slot + offset, -1)


@triton.jit
def shifted(position, offset):
    """Each position plus an offset. It is -1 for padding, and where the sum is negative or past int32."""
    slot = position + offset  # which is negative if it overflows
    return tl.where((position >= 0) & (slot >= 0) & (slot <= 2**31 - 1), slot, -1).to(tl.int32)


@triton.jit
def slots_in_row(position, table, row, has_row, PAGE: tl.constexpr):
    """Each position's slot by one row of the table, or -1."""
    row_ptr, row_width = table.ptr + row * table.row_stride, tl.where(has_row, table.width, 0)
    listed = (position >= 0) & (position // PAGE.size < row_width)
    page = tl.load(row_ptr + (position // PAGE.size).to(tl.int64) * table.column_stride, mask=listed, other=-1)
    return slot_in_page(page, position, PAGE)


@triton.jit
def slots_in_workspace(position, workspace, request, table, PAGE: tl.constexpr):
    """Each position's slot among the keys of a request in the workspace, or -1."""
    known = (request >= 0) & (request < workspace.num_requests)
    start = load_entry(workspace.starts, request.to(tl.int64), mask=known)
    return tl.where(position // PAGE.size < tl.where(known, table.width, 0), shifted(position, start), -1)


@triton.jit(do_not_specialize=["queries"])
def lookup_kernel(
    queries, k, table, positions, lengths, out, workspace, PAGE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    # Tiles are one-dimensional: with two, Triton passes the positions through shared memory to reach the table.
    if TILE.within_one_query:  # whose row is then found once
        column_tiles = (k - 1) // TILE.slots + 1
        query = (tl.program_id(0) // column_tiles).to(tl.int64)
        column = (tl.program_id(0) % column_tiles).to(tl.int64) * TILE.slots + tl.arange(0, TILE.slots)
        exists = column < k
    else:
        element = tl.program_id(0).to(tl.int64) * TILE.slots + tl.arange(0, TILE.slots)
        query, column = element // k, element % k
        exists = query < queries
    source = query * positions.row_stride + column * positions.column_stride
    # Positions are read once, and the table many times, so they should not push it out of the caches.
    position = tl.load(positions.ptr + source, mask=exists, other=-1, eviction_policy="evict_first")

    row, has_row = find_row(table, query, queries)
    if workspace is not None:
        request = load_entry(workspace.requests, query, mask=query < queries, other=-1)
        has_row &= request < 0
    row_ptr = table.ptr + row * table.row_stride
    row_width = tl.where(has_row, table.width, 0)
    listed = (position >= 0) & (position // PAGE.size < row_width)
    if lengths is not None:
        listed &= position < load_entry(lengths, query, mask=query < queries, other=0)
    if TILE.staged_width:
        # Reading the whole row need not wait for the positions, and shared memory serves scattered reads faster.
        entry = tl.arange(0, TILE.staged_width)
        pages = tl.load(row_ptr + entry.to(tl.int64) * table.column_stride, mask=entry < row_width)
        page = tl.where(listed, tl.gather(pages, tl.where(listed, position // PAGE.size, 0).to(tl.int32), 0), -1)
    else:
        page = tl.load(row_ptr + (position // PAGE.size).to(tl.int64) * table.column_stride, mask=listed, other=-1)

    target_ptr = out.ptr + query * out.row_stride + column * out.column_stride
    slot = slot_in_page(page, position, PAGE)
    if workspace is not None:
        slot = tl.maximum(slot, slots_in_workspace(position, workspace, request, table, PAGE))  # one of them is -1
    tl.store(target_ptr, slot, mask=exists, cache_modifier=".cs")


@lookup_op.plan
@workspace_lookup_op.plan
def plan_lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    rows: torch.Tensor | None,
    out: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    workspace_requests: torch.Tensor | None = None,
    workspace_starts: torch.Tensor | None = None,
) -> Launch:
    queries, k = indices.shape
    tile = lookup_tile(k, page_table.shape[1], is_prefill=cu_seqlens is not None or workspace_starts is not None)
    return Launch(
        lookup_kernel,
        queries * ceil_div(k, tile.slots) if tile.within_one_query else ceil_div(queries * k, tile.slots),
        table=table_group(page_table, cu_seqlens, rows),
        positions=matrix(indices),
        lengths=indices_group(lengths),
        out=matrix(out),
        workspace=workspace_group(workspace_requests, workspace_starts),
        queries=queries,
        k=k,
        PAGE=page_of(page_size, page_stride),
        TILE=tile,
        num_warps=LOOKUP_WARPS,
    )
