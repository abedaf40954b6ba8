"""`scores` and `packed_scores` for any GPU and any shape."""

import triton
import triton.language as tl

from ..._runtime.device_fp8 import dot_operand
from ..._runtime.device_functions import INTERPRETED, aligned, is_real, runtime_range, wait_for_earlier_kernels
from ..tiles import FILL_TILE, SCHEDULED_TILES
from .keys import count_unpaged_keys, load_keys
from .schedule import fill_unseen, find_work, lengths_and_rows, load_weights, locate_scores, split_bounds

_FILL_TILE, _SCHEDULED_TILES = tl.constexpr(FILL_TILE), tl.constexpr(SCHEDULED_TILES)


@triton.jit
def _load_queries(queries, work, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    """The values and the weight of each head of each query, one head to a row."""
    index, column = tl.arange(0, TILE.queries * TILE.heads), tl.arange(0, TILE.dim)[None, :]
    query, head = work.first_query + index // TILE.heads, (index % TILE.heads).to(tl.int64)
    exists = (query < work.last_query) & (head < queries.HEADS)
    head_offset = (query * queries.query_stride + head * queries.head_stride)[:, None]
    q_ptr = queries.ptr + (head_offset + column.to(tl.int64) * queries.dim_stride)
    q = tl.load(q_ptr, mask=exists[:, None] & (column < HEAD_DIM), other=0.0)
    return q, load_weights(queries, query, head, exists)


@triton.jit
def _operand(x, FORMAT: tl.constexpr):
    if FORMAT is not None:
        x = dot_operand(x, FORMAT)
    elif INTERPRETED:  # the interpreter multiplies bfloat16 as if its bits were integers
        x = x.to(tl.float32)
    return x


@triton.jit
def _find_pages(table, row, first, PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr):
    """The page of each position in a tile, or -1 past the row, and its offset there."""
    first = tl.cast(first, tl.int32)  # in the interpreter it is a Python int, which has no remainder by a constexpr
    if PAGE_SIZE % KEYS == 0:  # one page, so that all the keys' addresses follow from one
        entry, offset = first // PAGE_SIZE, aligned(first % PAGE_SIZE, KEYS) + tl.arange(0, KEYS)
    else:
        entry, offset = (first + tl.arange(0, KEYS)) // PAGE_SIZE, (first + tl.arange(0, KEYS)) % PAGE_SIZE
    row_ptr, row_width = table.ptr + row * table.row_stride, tl.where(row >= 0, table.width, 0)
    page = tl.load(row_ptr + tl.cast(entry, tl.int64) * table.column_stride, mask=entry < row_width, other=-1)
    return tl.broadcast_to(page, [KEYS]), offset


@triton.jit
def index_scores_kernel(cache, table, queries, schedule, out, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    work = find_work(queries, schedule, tl.arange(0, _SCHEDULED_TILES), TILE.queries)
    query = work.first_query + tl.arange(0, TILE.queries)
    lengths, rows = lengths_and_rows(queries, table, work, query, schedule.max_len)
    out_ptr = locate_scores(queries, out, query, rows)

    # One pass for each row that the tile's queries use.
    row = tl.max(rows)
    while row >= -1:
        seen = tl.where(rows == row, lengths, 0)
        start, stop = split_bounds(tl.max(seen), work, TILE.keys)
        if start < stop:
            q, weights = _load_queries(queries, work, cache.HEAD_DIM, TILE)
            q, column = _operand(q, queries.FORMAT), tl.arange(0, TILE.dim)[None, :]
            for done in runtime_range(0, stop - start, TILE.keys, num_stages=TILE.stages):
                first = start + done
                position = first + tl.arange(0, TILE.keys)
                if queries.starts is not None:
                    page, offset, real = row + position, position * 0, position < count_unpaged_keys(cache, row, stop)
                else:
                    page, offset = _find_pages(table, row, first, cache.PAGE_SIZE, TILE.keys)
                    real = is_real(page, cache.num_pages)
                keys, scale = load_keys(cache, page, offset, real, column)

                products = tl.dot(_operand(keys, queries.FORMAT), tl.trans(q))
                terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
                score = tl.sum(tl.reshape(terms, [TILE.keys, TILE.queries, TILE.heads]), 2) * scale[:, None]
                target_ptr = out_ptr[None, :] + position.to(tl.int64)[:, None] * out.column_stride
                score = tl.where(real[:, None], score, float("-inf"))
                tl.store(target_ptr, score, mask=position[:, None] < seen[None, :])
        row = tl.max(tl.where(rows < row, rows, -2))
    if schedule.FILL:
        fill_unseen(queries, work, out, schedule.max_len, tl.arange(0, _FILL_TILE))
