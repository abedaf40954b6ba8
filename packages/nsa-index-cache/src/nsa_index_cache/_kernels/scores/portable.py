"""`scores` for any GPU and any shape."""

import triton
import triton.language as tl

from ..._runtime.device_fp8 import dot_operand
from ..._runtime.device_functions import aligned, is_real, runtime_range, wait_for_earlier_kernels
from ..pages import locate
from ..tiles import FILL_TILE, SCHEDULED_TILES
from .schedule import fill_past_lengths, find_work, lengths_and_rows, load_weights, split_bounds

_FILL_TILE, _SCHEDULED_TILES = tl.constexpr(FILL_TILE), tl.constexpr(SCHEDULED_TILES)


@triton.jit
def _load_queries(queries, work, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    """The bytes and the weight of each head of each query, one head to a row."""
    index, column = tl.arange(0, TILE.queries * TILE.heads), tl.arange(0, TILE.dim)[None, :]
    query, head = work.first_query + index // TILE.heads, (index % TILE.heads).to(tl.int64)
    exists = (query < work.last_query) & (head < queries.HEADS)
    head_offset = (query * queries.query_stride + head * queries.head_stride)[:, None]
    q_ptr = queries.ptr + (head_offset + column.to(tl.int64) * queries.dim_stride)
    q = tl.load(q_ptr, mask=exists[:, None] & (column < HEAD_DIM), other=0)
    return q, load_weights(queries, query, head, exists)


@triton.jit
def _find_pages(row_ptr, stride, row_width, first, PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr):
    """The page of each position in a tile, or -1 past the row, and its offset there."""
    first = tl.cast(first, tl.int32)  # in the interpreter it is a Python int, which has no remainder by a constexpr
    if PAGE_SIZE % KEYS == 0:  # one page, so that all the keys' addresses follow from one
        entry, offset = first // PAGE_SIZE, aligned(first % PAGE_SIZE, KEYS) + tl.arange(0, KEYS)
    else:
        entry, offset = (first + tl.arange(0, KEYS)) // PAGE_SIZE, (first + tl.arange(0, KEYS)) % PAGE_SIZE
    page = tl.load(row_ptr + tl.cast(entry, tl.int64) * stride, mask=entry < row_width, other=-1)
    return tl.broadcast_to(page, [KEYS]), offset


@triton.jit
def index_scores_kernel(cache, table, queries, schedule, out, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    work = find_work(queries, schedule, tl.arange(0, _SCHEDULED_TILES), TILE.queries)
    query = work.first_query + tl.arange(0, TILE.queries)
    lengths, rows = lengths_and_rows(queries, table, work, query, schedule.max_len)
    out_ptr = out.ptr + query * out.row_stride

    # One pass for each row of the table that the tile's queries use.
    row = tl.max(rows)
    while row >= -1:
        seen = tl.where(rows == row, lengths, 0)
        start, stop = split_bounds(tl.max(seen), work, TILE.keys)
        if start < stop:
            q, weights = _load_queries(queries, work, cache.HEAD_DIM, TILE)
            q, column = dot_operand(q, queries.FORMAT), tl.arange(0, TILE.dim)[None, :]
            row_ptr, row_width = table.ptr + row * table.row_stride, tl.where(row >= 0, table.width, 0)

            for done in runtime_range(0, stop - start, TILE.keys, num_stages=TILE.stages):
                first = start + done
                position = first + tl.arange(0, TILE.keys)
                page, offset = _find_pages(row_ptr, table.column_stride, row_width, first, cache.PAGE_SIZE, TILE.keys)
                real = is_real(page, cache.num_pages, -1)
                key_ptr, scale_ptr = locate(cache, page, offset)
                keys = tl.load(key_ptr[:, None] + column, mask=real[:, None] & (column < cache.HEAD_DIM), other=0)
                scale = tl.load(scale_ptr, mask=real, other=0)

                products = tl.dot(dot_operand(keys, queries.FORMAT), tl.trans(q))
                terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
                score = tl.sum(tl.reshape(terms, [TILE.keys, TILE.queries, TILE.heads]), 2) * scale[:, None]
                target_ptr = out_ptr[None, :] + position.to(tl.int64)[:, None] * out.column_stride
                score = tl.where(real[:, None], score, float("-inf"))
                tl.store(target_ptr, score, mask=position[:, None] < seen[None, :])
        row = tl.max(tl.where(rows < row, rows, -2))
    if schedule.FILL:
        fill_past_lengths(queries, work, out, schedule.max_len, tl.arange(0, _FILL_TILE))
