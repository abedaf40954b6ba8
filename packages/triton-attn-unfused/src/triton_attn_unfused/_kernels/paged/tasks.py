"""What an attention program takes from the schedule, and where it finds its rows and keys.

A task is a tile of one request's rows and a split of the keys that they see. Each key head gets a program for it. Row r
of a request is query `r // group` of head `r % group` in that key head's group.

These functions make no `arange` of their own, so that Gluon kernels can call them with any layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import Matrix
from ..._runtime.device_pages import unsigned
from ..._runtime.plan import Unspecialized
from ..cache_rows import RowCache, is_real_slot
from ..logits import LogitRows
from ..vectors import QueryHeads

RECORD_SIZE = 16  # the int32s that hold a task. A list starts with a record that holds its length
RECORD = tl.constexpr(RECORD_SIZE)
TAKEN = tl.constexpr(1)  # in that first record, a counter for programs that take one task after another


class Task(NamedTuple):
    request: Any
    first_query: Any  # the request's, among the packed queries
    q_len: Any
    offset: Any  # the position of its first query
    shift: Any  # from a position to its index along the table's row
    start: Any  # of the positions to read
    end: Any
    tile: Any  # of rows
    splits: Any
    partial: Any  # its place among the partial results, if there are several splits


class TablePointer(NamedTuple):
    ptr: Unspecialized
    row_stride: Unspecialized
    column_stride: int


class UnpagedCache(NamedTuple):
    """For caches that hold each context in one row, whose length may change from call to call."""

    num_rows: Unspecialized
    k_stride: int
    v_stride: int


class Problem(NamedTuple):
    q: QueryHeads
    k_cache: RowCache
    v_cache: RowCache
    table: TablePointer | None
    unpaged: UnpagedCache | None  # with it, any table has one column, and the caches are those of one row
    alibi: Matrix | None
    mask: None
    scale: float | None  # logits.py explains this and `unit`
    unit: float
    softcap: float | None
    window: Unspecialized
    lookahead: Unspecialized
    kv_heads: Unspecialized


class Rows(NamedTuple):
    member: Any  # of the task's tile
    head: Any
    query: Any  # among the packed queries
    row: Any  # among all of the call's
    exists: Any


@triton.jit
def store_tasks(list_ptr, index, task, mask):
    for field in tl.static_range(len(task)):
        tl.store(list_ptr + (index.to(tl.int64) + 1) * RECORD + field, task[field], mask=mask)


@triton.jit
def load_task(list_ptr, index):
    """Past the list's length it holds nothing of use."""
    at = list_ptr + (index.to(tl.int64) + 1) * RECORD
    return Task(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5),
        tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9),
    )  # fmt: skip


@triton.jit
def key_tiles(task, KEYS: tl.constexpr):
    """At least one, for kernels whose warps end a task with its last tile."""
    return tl.maximum(tl.cdiv(task.end, KEYS) - task.start // KEYS, 1)


@triton.jit
def rows_at(task, kv_head, kv_heads, member, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """These members of the task's tile."""
    row = task.tile.to(tl.int64) * ROWS + member
    head, query = kv_head * GROUP + row % GROUP, task.first_query + row // GROUP
    return Rows(member, head, query, query * kv_heads * GROUP + head, row // GROUP < task.q_len)


@triton.jit
def query_range(q_len, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A tile's first and last query, within its request."""
    first_row = tile.to(tl.int64) * ROWS
    return (first_row // GROUP).to(tl.int32), tl.minimum((first_row + ROWS - 1) // GROUP, q_len - 1).to(tl.int32)


@triton.jit
def logit_rows(problem, task, rows, lowest, highest, KEYS: tl.constexpr):
    """For rows whose queries lie from `lowest` to `highest`. Tiles of keys start at multiples of KEYS."""
    position, slope = (rows.query - task.first_query).to(tl.int32) + task.offset, 0
    if problem.alibi is not None:
        slopes_ptr = problem.alibi.ptr + task.request.to(tl.int64) * problem.alibi.row_stride
        slope = tl.load(
            slopes_ptr + rows.head * problem.alibi.column_stride,
            mask=tl.where(task.end > 0, rows.exists, False),
            other=0,
        ).to(tl.float32)
    ahead, start = task.offset + problem.lookahead, task.start // KEYS * KEYS
    return LogitRows(
        task.end, position, position + problem.lookahead, lowest + ahead, highest + ahead, slope, start, task.end,
        0, 0, 0, 0,
    )  # fmt: skip


@triton.jit
def task_bounds(problem, task, rows, CONFIG: tl.constexpr):
    """The `logit_rows` of some of a task's own rows."""
    lowest, highest = query_range(task.q_len, task.tile, CONFIG.group, CONFIG.rows)
    return logit_rows(problem, task, rows, lowest, highest, CONFIG.keys)


@triton.jit
def _table_entry(problem, task, column, is_read):
    if problem.table is None:
        entry = tl.where(is_read, task.request, -1)
    else:
        row_ptr = problem.table.ptr + task.request.to(tl.int64) * problem.table.row_stride
        entry = tl.load(row_ptr + column.to(tl.int64) * problem.table.column_stride, mask=is_read, other=-1)
    return entry


@triton.jit
def head_starts(problem, task, kv_head):
    """Pointers to a key head's slot 0, in the keys and in the values."""
    k_ptr = problem.k_cache.ptr + kv_head * problem.k_cache.head_stride
    v_ptr = problem.v_cache.ptr + kv_head * problem.v_cache.head_stride
    if problem.unpaged is not None:
        row = _table_entry(problem, task, task.end * 0, task.end > 0).to(tl.int64)
        k_ptr, v_ptr = k_ptr + row * problem.unpaged.k_stride, v_ptr + row * problem.unpaged.v_stride
    return k_ptr, v_ptr


@triton.jit
def load_pages(problem, task, key):
    """The page or the row of each of these positions, or -1 for one that the task does not read."""
    column = unsigned(key + task.shift) // problem.k_cache.pages.PAGE_SIZE if problem.unpaged is None else key * 0
    return _table_entry(problem, task, column, (key >= task.start) & (key < task.end))


@triton.jit
def slots_in(page, problem, task, key):
    """The slot of each position, given `load_pages`, or -1."""
    SIZE: tl.constexpr = problem.k_cache.pages.PAGE_SIZE
    num_slots = problem.k_cache.pages.num_slots
    if problem.unpaged is None:
        slot = page.to(num_slots.dtype) * SIZE + (unsigned(key + task.shift) % SIZE).to(num_slots.dtype)
        is_real = is_real_slot(page, num_slots // SIZE)
    else:
        slot, is_real = key + task.shift, is_real_slot(page, problem.unpaged.num_rows)
    return tl.where(is_real, slot, -1)
