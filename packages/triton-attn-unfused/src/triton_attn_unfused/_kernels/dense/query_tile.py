"""A tile of rows: what a program sets up before it loops over keys, or for each step of a loop over queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import aligned, load_entry, runtime_range
from ..logits import LogitRows, visible_keys
from ..matrices import row_pointers
from ..vectors import head_pointer, load_vectors, rows_from, store_vectors, tile_start, vector_pointers
from .dropout import load_seeds
from .tiles import MASK_SCAN

_MASK_SCAN = tl.constexpr(MASK_SCAN)


class QueryTile(NamedTuple):
    batch: Any
    first_row: Any
    first_column: Any  # of the values
    head: Any  # this and the next six have an entry for each row
    query: Any
    row: Any  # among all of the call's
    exists: Any
    is_owned: Any  # of the programs that share wide values, the first writes everything else
    seeds: Any
    q_ptr: Any
    q: Any
    k_ptr: Any
    v_ptr: Any


@triton.jit
def load_query_tile(problem, splits, CONFIG: tl.constexpr):
    """This program's. Programs count through the columns of values, then any splits, then the tiles of rows."""
    tile, first_column = tl.program_id(0) // CONFIG.v_tiles, tl.program_id(0) % CONFIG.v_tiles * CONFIG.v_block
    if splits is not None:
        tile //= splits
    batch, kv_head, first_row = tile_start(tile, problem.q_len, problem.kv_heads, CONFIG.group, CONFIG.rows)
    head, query = rows_from(first_row, kv_head, CONFIG.group, CONFIG.rows)
    row, exists = (batch * problem.kv_heads * CONFIG.group + head) * problem.q_len + query, query < problem.q_len
    is_owned, seeds = tl.where(first_column == 0, exists, False), load_seeds(problem, row, exists)
    q_ptr = vector_pointers(problem.q, batch, query, head)
    q = load_vectors(q_ptr, exists, 0, problem.q.dim_stride, CONFIG.dim, CONFIG.dim_block)
    k_ptr, v_ptr = head_pointer(problem.k, batch, kv_head), 0
    if CONFIG.v_dim:
        v_ptr = head_pointer(problem.v, batch, kv_head)
    return QueryTile(batch, first_row, first_column, head, query, row, exists, is_owned, seeds, q_ptr, q, k_ptr, v_ptr)


@triton.jit
def _unpadded_keys(row_ptr, stride, start, end, k_len, KEYS: tl.constexpr):
    """Narrow a range of keys to where a boolean row is True, and find a range within which it is never False."""
    lowest, highest = tl.zeros([_MASK_SCAN], tl.int32) + end, tl.zeros([_MASK_SCAN], tl.int32) + start
    count = tl.zeros([_MASK_SCAN], tl.int32)
    for first in runtime_range(start, end, _MASK_SCAN):
        key = first + tl.arange(0, _MASK_SCAN)
        kept = (tl.load(row_ptr + key.to(tl.int64) * stride, mask=key < k_len, other=0) != 0) & (key < end)
        lowest, highest = tl.where(kept, tl.minimum(lowest, key), lowest), tl.where(kept, key + 1, highest)
        count += kept.to(tl.int32)
    start, end = tl.min(lowest), tl.max(highest)
    return tl.minimum(start, end) // KEYS * KEYS, end, start, tl.where(tl.sum(count) == end - start, end, 0)


@triton.jit
def logit_rows(problem, tile, CONFIG: tl.constexpr):
    k_len = aligned(problem.k_len, CONFIG.align)
    lowest = (tile.first_row // CONFIG.group).to(tl.int32) + problem.offset
    highest = ((tile.first_row + CONFIG.rows - 1) // CONFIG.group).to(tl.int32) + problem.offset
    position = tile.query.to(tl.int32) + problem.offset
    start, end = visible_keys(lowest, highest, k_len, problem.window, CONFIG.causal, CONFIG.first_keys)
    slope, mask_ptr, mask_exists, unmasked_start, unmasked_end = 0, 0, tile.exists, 0, 0
    if problem.alibi is not None:
        slope = load_entry(problem.alibi, tile.head).to(tl.float32)
    if CONFIG.scans_mask:
        mask_ptr = problem.mask.ptr + tile.batch * aligned(problem.mask.batch_stride, CONFIG.align)
        start, end, unmasked_start, unmasked_end = _unpadded_keys(
            mask_ptr, problem.mask.key_stride, start, end, k_len, CONFIG.first_keys
        )
        mask_ptr, mask_exists = mask_ptr + tl.zeros([1], tl.int32), tl.full([1], 1, tl.int1)
    elif problem.mask is not None:
        mask_ptr = row_pointers(problem.mask, tile.batch, tile.head, tile.query, CONFIG.align)
    return LogitRows(
        k_len, position, position, lowest, highest, slope, start, end, mask_ptr, mask_exists, unmasked_start,
        unmasked_end,
    )  # fmt: skip


@triton.jit
def rows_of_one_head(problem, batch, head, first_query, CONFIG: tl.constexpr):
    """`logit_rows` for a program that takes one tile of keys across the queries."""
    k_len, query = aligned(problem.k_len, CONFIG.align), first_query + tl.arange(0, CONFIG.rows)
    lowest, position = first_query + problem.offset, query + problem.offset
    slope, mask_ptr, mask_exists = 0, 0, query < problem.q_len
    if problem.alibi is not None:
        slope = tl.load(problem.alibi.ptr + head * problem.alibi.stride + tl.zeros([1], tl.int32)).to(tl.float32)
    if CONFIG.has_padding_mask:  # one row serves all
        mask_ptr = problem.mask.ptr + batch * problem.mask.batch_stride + tl.zeros([1], tl.int32)
        mask_exists = tl.full([1], 1, tl.int1)
    elif problem.mask is not None:
        mask_ptr = row_pointers(problem.mask, batch, head, query.to(tl.int64), CONFIG.align)
    return LogitRows(
        k_len, position, position, lowest, lowest + CONFIG.rows - 1, slope, 0, k_len, mask_ptr, mask_exists, 0, 0
    )


@triton.jit
def store_output(out, result, tile, CONFIG: tl.constexpr):
    out_ptr = vector_pointers(out, tile.batch, tile.query, tile.head)
    store_vectors(out_ptr, result, tile.exists, tile.first_column, out.dim_stride, CONFIG.v_dim, CONFIG.v_block)


@triton.jit
def own_split(start, end, splits, CONFIG: tl.constexpr):
    """This program's split, and its part of a range of keys."""
    split = tl.program_id(0) // CONFIG.v_tiles % splits
    size = tl.cdiv(end - start, splits * CONFIG.keys) * CONFIG.keys
    return split, start + split * size, tl.minimum(start + (split + 1) * size, end)
