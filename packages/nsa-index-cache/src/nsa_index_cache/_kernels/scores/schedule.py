"""What each program of `scores` does: it holds a tile of neighbouring queries, and takes a split of their keys.

The grid is fixed by the shapes. The programs read the lengths, and share themselves out so that a long request gets
more of them than a short one. Gluon kernels call these functions too, so their callers make each `arange`.

Unpaged keys have no table. A query's row is then its first key, from which its positions count.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import Indices, Matrix, load_entry, runtime_range
from ..._runtime.device_requests import request_span
from ..._runtime.device_tables import find_row
from ..._runtime.plan import Unspecialized
from ..tiles import MIN_SPLIT_KEYS

_MIN_SPLIT_KEYS = tl.constexpr(MIN_SPLIT_KEYS)
_FILL_COST = tl.constexpr(1 / 32)  # of a score's 4 bytes, against a key's 132


class Queries(NamedTuple):
    ptr: Any
    query_stride: int
    head_stride: int
    dim_stride: int
    weights: Matrix | None
    scales: Matrix | None
    starts: Indices | None  # among unpaged keys
    ends: Indices | None  # without starts, these are lengths
    total: Unspecialized
    per_tile: Unspecialized
    per_row: int
    HEADS: int
    FORMAT: int | None  # of fp8
    ABSOLUTE: bool  # whether position 0 goes in the column of its key's index, and not in column 0


class Schedule(NamedTuple):
    """Tiles of queries are taken in groups, each of which shares out its own programs."""

    tiles: Unspecialized  # in a group
    programs: Unspecialized  # for a group
    max_len: Unspecialized
    FILL: bool


class Work(NamedTuple):
    tile: Any
    first_query: Any
    last_query: Any
    split: Any
    splits: Any


@triton.jit
def _clamped(count, max_len):
    return tl.minimum(tl.maximum(count, 0), max_len).to(tl.int32)


@triton.jit
def _load_starts(queries, query, exists):
    return load_entry(queries.starts, query, mask=exists, other=0).to(tl.int64)


@triton.jit
def _load_lengths(queries, query, exists, max_len):
    lengths = load_entry(queries.ends, query, mask=exists, other=0)
    if queries.ABSOLUTE:
        lengths = _clamped(lengths, max_len) - _clamped(_load_starts(queries, query, exists), max_len)
    elif queries.starts is not None:
        starts = _load_starts(queries, query, exists)
        lengths = tl.maximum(lengths, starts) - starts  # so that a very negative end cannot wrap round
    return _clamped(lengths, max_len)


@triton.jit
def _tile_costs(queries, schedule, first_query, exists, QUERIES: tl.constexpr):
    """An estimate, in keys. Finding rows is slow, so neighbours whose lengths are within one count as one request."""
    cost, last_length = first_query.to(tl.float32) * 0, (first_query * 0).to(tl.int32)
    for i in tl.static_range(QUERIES):
        is_query = exists & (first_query + i < tl.minimum(first_query + queries.per_tile, queries.total))
        length = _load_lengths(queries, first_query + i, is_query, schedule.max_len)
        cost += tl.where(tl.abs(length - last_length) > 1, length, 0)
        if schedule.FILL:
            cost += tl.where(is_query, schedule.max_len - length, 0) * _FILL_COST
        last_length = length
    return cost


@triton.jit
def find_work(queries, schedule, tile, QUERIES: tl.constexpr):
    """`tile` is an `arange` that covers a group. Each tile gets one program, and a share of the rest by its cost."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # in prefill the last queries see most, so they start first
    group, program = index // schedule.programs, index % schedule.programs
    own_tile, start, stop = group.to(tl.int64) * schedule.tiles, 0, schedule.programs
    if schedule.tiles > 1:
        costs = _tile_costs(queries, schedule, (own_tile + tile) * queries.per_tile, tile < schedule.tiles, QUERIES)
        costs = (costs * (2.0**20 / schedule.max_len)).to(tl.int32)  # as integers, whose totals never decrease
        share = (schedule.programs - schedule.tiles) / tl.maximum(tl.sum(costs, 0), 1).to(tl.float32)
        ends = tile + 1 + (tl.cumsum(costs, 0).to(tl.float32) * share).to(tl.int32)
        ends = tl.where(tile < schedule.tiles - 1, ends, schedule.programs)
        before = tl.max(tl.where(ends <= program, ends * tile.shape[0] + tile + 1, 0), 0)
        start, stop = before // tile.shape[0], tl.min(tl.where(ends > program, ends, schedule.programs), 0)
        own_tile += before % tile.shape[0]
    last_query = tl.minimum((own_tile + 1) * queries.per_tile, queries.total)
    return Work(own_tile, own_tile * queries.per_tile, last_query, program - start, stop - start)


@triton.jit
def _table_rows(queries, table, work, query):
    # Where each request has one tile of drafts, this spares a bisection, which takes 2 µs on an H200.
    request, is_its_tile = work.tile, False
    if table.cu_seqlens is not None:
        start, end, in_order = request_span(table.cu_seqlens, request, request < table.num_requests, queries.total)
        is_its_tile = in_order & (start <= work.first_query) & (work.last_query <= end)
    if is_its_tile:
        rows = query * 0 + request
    else:
        rows, has_row = find_row(table, query, queries.total)
        rows = tl.where(has_row, rows // queries.per_row, -1)
    return rows


@triton.jit
def lengths_and_rows(queries, table, work, query, max_len):
    """A query's row is -1 if it has none, and -2 if the query is not one of this tile's."""
    lengths = _load_lengths(queries, query, query < work.last_query, max_len)
    if queries.starts is not None:
        rows = tl.maximum(_load_starts(queries, query, query < work.last_query), -1)
    else:
        rows = _table_rows(queries, table, work, query)
    return lengths, tl.where(query < work.last_query, rows, -2)


@triton.jit
def locate_scores(queries, out, query, rows):
    """Where each query's score of position 0 goes."""
    out_ptr = out.ptr + query * out.row_stride
    if queries.ABSOLUTE:
        out_ptr += tl.maximum(rows, 0) * out.column_stride
    return out_ptr


@triton.jit
def split_bounds(count, work, STEP: tl.constexpr):
    """The bounds of this program's run of `count` places."""
    size = tl.maximum(tl.cdiv(tl.cdiv(count, work.splits), STEP) * STEP, _MIN_SPLIT_KEYS)
    return work.split * size, tl.minimum((work.split + 1) * size, count)


@triton.jit
def load_weights(queries, query, head, exists):
    given, scales = queries.weights, queries.scales
    weights = tl.load(given.ptr + query * given.row_stride + head * given.column_stride, mask=exists, other=0)
    if queries.scales is not None:
        weights *= tl.load(scales.ptr + query * scales.row_stride + head * scales.column_stride, mask=exists, other=0)
    return weights


@triton.jit
def _fill(work, out, query, low, high, column):
    """This program's share of a query's columns from `low` up to `high`."""
    STEP: tl.constexpr = column.shape[0]
    aligned_low = low // 32 * 32  # so that a warp writes whole lines
    start, stop = split_bounds(tl.where(low < high, high - aligned_low, 0), work, STEP)
    for first in runtime_range(aligned_low + start, aligned_low + stop, STEP):
        place = first + column
        score_ptr = out.ptr + query * out.row_stride + place.to(tl.int64) * out.column_stride
        tl.store(score_ptr, float("-inf"), mask=(place >= low) & (place < high))


@triton.jit
def fill_unseen(queries, work, out, max_len, column):
    """`column` is an `arange` of as many scores as to write at a time."""
    for i in runtime_range((work.last_query - work.first_query).to(tl.int32)):
        query = work.first_query + i
        end = _load_lengths(queries, query, True, max_len)
        if queries.ABSOLUTE:
            start = _clamped(_load_starts(queries, query, True), max_len)
            _fill(work, out, query, start * 0, start, column)
            end += start
        _fill(work, out, query, end, max_len, column)
