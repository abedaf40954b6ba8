"""Scoring for Hopper, in Gluon, for fp8 keys that are unpaged or whose pages hold whole tiles of 64.

A program is one warp group. Several share a multiprocessor, so that one's wgmma runs while another sums its products.
The keys are the rows of a product, and the heads of the tile's queries its columns. Four threads hold each row, two
columns of every eight each. The queries take turns within those eight, so that with four queries a thread has all the
heads of one, and sums them with no help from its neighbours.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.device_functions import aligned, is_real, wait_for_earlier_kernels
from ..._runtime.device_gluon import BY_THREAD, UNSWIZZLED_1D, async_load, barrier, copy_vectors, split_columns, uniform
from ..pages import locate
from ..tiles import FILL_TILE, SCHEDULED_TILES, SCORED_KEYS
from .keys import count_unpaged_keys
from .schedule import fill_unseen, find_work, lengths_and_rows, load_weights, locate_scores, split_bounds

_KEYS, _FILL_TILE, _SCHEDULED_TILES = map(gl.constexpr, (SCORED_KEYS, FILL_TILE, SCHEDULED_TILES))
_BY_LANE = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))  # alike in each warp
_COPIED = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # eight threads copy a 128-byte line


@gluon.constexpr_function
def _products_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def _scores_layout(queries):
    """Where `[keys, queries]` lie once the products are summed."""
    lanes = [[0, queries // 4], [0, queries // 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, queries])


@gluon.jit
def _query_and_head(queries, work, column, QUERIES: gl.constexpr):
    RUN: gl.constexpr = 8 // QUERIES
    query, head = work.first_query + column % 8 // RUN, (column // 8 * RUN + column % RUN).to(gl.int64)
    return query, head, (query < work.last_query) & (head < queries.HEADS)


@gluon.jit
def _load_queries(queries, work, q, QUERIES: gl.constexpr):
    """Start each product's columns on their way to `q`, and return their weights."""
    COLUMNS: gl.constexpr = q.shape[1]
    STEPS: gl.constexpr = q.shape[0]
    weights = ()
    for step in gl.static_range(STEPS):
        column = step * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, _COPIED))
        query, head, exists = _query_and_head(queries, work, column, QUERIES)
        q_ptr = queries.ptr + query * queries.query_stride + head * queries.head_stride
        copy_vectors(q.index(step), q_ptr.to(gl.pointer_type(gl.float8e4nv)), exists)
    async_copy.commit_group()
    for step in gl.static_range(STEPS):
        column = step * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, _products_layout(COLUMNS)))
        query, head, exists = _query_and_head(queries, work, column, QUERIES)
        weights += (load_weights(queries, query, head, exists),)
    return weights


@gluon.jit
def _find_pages(cache, table, row, first, stop):
    """The page of each of the 32 tiles from position `first`, or -1. Each thread of a warp holds one."""
    position = first + gl.arange(0, 32, _BY_LANE) * _KEYS
    entry = position // cache.PAGE_SIZE
    entry_ptr = table.ptr + row * table.row_stride + entry.to(gl.int64) * table.column_stride
    page = gl.load(entry_ptr, mask=(position < stop) & (entry < gl.where(row >= 0, table.width, 0)), other=-1)
    return gl.where(is_real(page, cache.num_pages), page, -1).to(gl.int32)


@gluon.jit
def _copy_keys(cache, pages, lane, first, keys, scales):
    """Start the tile at position `first` on its way to shared memory, and return 1 if its page is real."""
    page = gl.max(gl.where(gl.arange(0, 32, _BY_LANE) == lane, pages, -1), 0)
    keys_ptr, scales_ptr = locate(cache, page, aligned(first % cache.PAGE_SIZE, _KEYS))
    key, dim = gl.arange(0, _KEYS, gl.SliceLayout(1, _COPIED)), gl.arange(0, keys.shape[1], gl.SliceLayout(0, _COPIED))
    byte = key[:, None] * cache.HEAD_DIM + dim[None, :]
    async_load(keys, keys_ptr.to(gl.pointer_type(gl.float8e4nv)) + byte, page >= 0)
    async_load(scales, scales_ptr + gl.arange(0, _KEYS, BY_THREAD), page >= 0)
    async_copy.commit_group()
    return (page >= 0).to(gl.int32)


@gluon.jit
def _copy_unpaged_keys(cache, row, count, first, keys, scales):
    """Likewise for the keys from `row` on, of which only `count` are real."""
    key = gl.arange(0, _KEYS, gl.SliceLayout(1, _COPIED))
    keys_ptr = (cache.ptr + (row + first) * cache.HEAD_DIM).to(gl.pointer_type(gl.float8e4nv))
    copy_vectors(keys, keys_ptr + key * cache.HEAD_DIM, key < count - first)
    key = gl.arange(0, _KEYS, BY_THREAD)
    async_load(scales, cache.scales_ptr + (row + first + key) * cache.scale_stride, key < count - first)
    async_copy.commit_group()


@gluon.jit
def _multiply(keys, q, COLUMNS: gl.constexpr):
    unused = gl.zeros([_KEYS, COLUMNS], gl.float32, _products_layout(COLUMNS))
    return warpgroup_mma(keys, q.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _add_heads(sums, products, weights):
    """Add to `[keys, 8]` sums, in one fused multiply-add for each product."""
    terms = split_columns(gl.maximum(products, 0.0, tl.PropagateNan.ALL), 8)
    factors = split_columns(gl.broadcast(weights[None, :], products)[0], 8)
    for i in gl.static_range(len(terms)):
        sums = terms[i] * factors[i] if sums is None else gl.fma(terms[i], factors[i], sums)
    return sums


@gluon.jit
def hopper_scores_kernel(cache, table, queries, schedule, out, TILE: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    COLUMNS: gl.constexpr = TILE.columns  # of one product
    STEPS: gl.constexpr = TILE.queries * TILE.heads // COLUMNS
    AHEAD: gl.constexpr = TILE.stages - 1
    SCORES: gl.constexpr = _scores_layout(TILE.queries)
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    q = gl.allocate_shared_memory(gl.float8e4nv, [STEPS, COLUMNS, TILE.dim], SWIZZLED)
    keys = gl.allocate_shared_memory(gl.float8e4nv, [TILE.stages, _KEYS, TILE.dim], SWIZZLED)
    scales = gl.allocate_shared_memory(gl.float32, [TILE.stages, _KEYS], UNSWIZZLED_1D)

    work = find_work(queries, schedule, gl.arange(0, _SCHEDULED_TILES, BY_THREAD), TILE.queries)
    weights = _load_queries(queries, work, q, TILE.queries)
    member = gl.arange(0, TILE.queries, gl.SliceLayout(0, SCORES))
    lengths, rows = lengths_and_rows(queries, table, work, work.first_query + member, schedule.max_len)
    key = gl.arange(0, _KEYS, gl.SliceLayout(1, SCORES))[:, None]
    out_ptr = (
        locate_scores(queries, out, work.first_query + member, rows)[None, :] + key.to(gl.int64) * out.column_stride
    )

    # One pass for each row that the tile's queries use.
    row = gl.max(rows, 0)
    while uniform((row >= -1).to(gl.int32)) != 0:
        seen = gl.where(rows == row, lengths, 0)
        start, stop = split_bounds(gl.max(seen, 0), work, _KEYS)
        start, stop = uniform(start), uniform(stop)
        if start < stop:
            room = seen[None, :] - key
            real_tiles = 0  # a bit for each tile of a page that is on its way
            if queries.starts is not None:
                count = uniform(count_unpaged_keys(cache, row, stop))
                for i in gl.static_range(AHEAD):
                    _copy_unpaged_keys(cache, row, count, start + i * _KEYS, keys.index(i), scales.index(i))
            else:
                pages = _find_pages(cache, table, row, start, stop)
                for i in gl.static_range(AHEAD):
                    real_tiles |= _copy_keys(cache, pages, i, start + i * _KEYS, keys.index(i), scales.index(i)) << i

            stage, free, lane = 0, AHEAD, AHEAD
            for first in range(start, stop, _KEYS):
                ahead, sums = first + AHEAD * _KEYS, None
                if queries.starts is None:
                    if lane == 0:
                        pages = _find_pages(cache, table, row, ahead, stop)
                async_copy.wait_group(AHEAD - 1)
                barrier()
                fence_async_shared()
                pending = _multiply(keys.index(stage), q.index(0), COLUMNS)
                scale = scales.index(stage).load(gl.SliceLayout(1, SCORES))
                for step in gl.static_range(1, STEPS):
                    sums = _add_heads(sums, warpgroup_mma_wait(0, deps=[pending]), weights[step - 1])
                    pending = _multiply(keys.index(stage), q.index(step), COLUMNS)
                if queries.starts is not None:
                    _copy_unpaged_keys(cache, row, count, ahead, keys.index(free), scales.index(free))
                    real = key < count - first
                else:
                    real_tiles |= _copy_keys(cache, pages, lane, ahead, keys.index(free), scales.index(free)) << AHEAD
                    real = real_tiles & 1 != 0
                sums = _add_heads(sums, warpgroup_mma_wait(0, deps=[pending]), weights[STEPS - 1])
                sums = gl.sum(gl.reshape(sums, [_KEYS, TILE.queries, 8 // TILE.queries]), 2)
                score = gl.convert_layout(sums, SCORES, assert_trivial=True) * scale[:, None]
                score = gl.where(real, score, float("-inf"))
                gl.store(out_ptr + gl.cast(first, gl.int64) * out.column_stride, score, mask=first < room)
                stage, free = gl.where(stage == AHEAD, 0, stage + 1), stage
                lane, real_tiles = (lane + 1) & 31, real_tiles >> 1
            async_copy.wait_group(0)  # before another pass takes the same buffers
            barrier()
        row = gl.max(gl.where(rows < row, rows, -2), 0)
    async_copy.wait_group(0)
    if schedule.FILL:
        fill_unseen(queries, work, out, schedule.max_len, gl.arange(0, _FILL_TILE, BY_THREAD))
