"""Where a task's results go: to the output, or if its tile has several splits, to scratch for the merge.

As in tasks.py, these functions make no `arange` of their own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import Vector, rounded_to
from ..cache_rows import scale_of
from ..online_softmax import load_sinks, normalizer_of, store_stats, with_sink
from ..partials import ROW_MAX, ROW_SUM
from ..vectors import QueryHeads, query_pointers


class Results(NamedTuple):
    """Either `out` and `lse_ptr`, or `stats_ptr` for each row's maximum and normaliser."""

    out: QueryHeads | None
    lse_ptr: Any
    stats_ptr: Any
    sinks: Vector | None
    unit: float
    empty_lse: float


class Partials(NamedTuple):
    """`[places, kv_heads, ROWS, WIDTH]`, with rows as partials.py describes them."""

    ptr: Any
    ROWS: int
    WIDTH: int


@triton.jit
def partial_pointers(partials, place, kv_head, kv_heads, member):
    return partials.ptr + ((place * kv_heads + kv_head.to(tl.int32)) * partials.ROWS + member) * partials.WIDTH


@triton.jit
def end_softmax(results, rows, is_stored, row_max, row_sum):
    """Store the rows' stats or log-sum-exp, and return their normaliser."""
    normalizer = normalizer_of(row_max, row_sum, results.unit, results.sinks, rows.head)
    if results.stats_ptr is not None:
        store_stats(results.stats_ptr, rows.row, is_stored, row_max, normalizer)
    else:
        lse = tl.where(row_sum == 0, results.empty_lse, row_max * results.unit + tl.log(row_sum))
        if results.sinks is not None:
            lse = with_sink(lse, load_sinks(results.sinks, rows.head, is_stored))
        tl.store(results.lse_ptr + rows.row, lse, mask=is_stored)
    return normalizer


@triton.jit
def store_output(out, rows, vectors, column, V_DIM: tl.constexpr):
    out_ptr = query_pointers(out, rows)[:, None] + column.to(tl.int64)[None, :] * out.dim_stride
    mask = rows.exists[:, None] & (column < V_DIM)[None, :]
    tl.store(out_ptr, rounded_to(vectors, out.ptr.dtype.element_ty), mask=mask)


@triton.jit
def end_task(problem, partials, results, task, kv_head, rows, row_max, row_sum, V_DIM: tl.constexpr):
    """Store what is known of each row, and return the factor for its weighted sum of values."""
    factor = rows.exists.to(tl.float32)
    if task.splits > 1:
        partial_ptr = partial_pointers(partials, task.partial, kv_head, problem.kv_heads, rows.member) + V_DIM
        tl.store(partial_ptr + ROW_MAX, row_max, mask=rows.exists)
        tl.store(partial_ptr + ROW_SUM, row_sum, mask=rows.exists)
    else:
        factor = end_softmax(results, rows, rows.exists, row_max, row_sum)
    return factor * scale_of(problem.v_cache, kv_head)


@triton.jit
def store_partial(problem, partials, task, kv_head, rows, acc, column, V_DIM: tl.constexpr):
    partial_ptr = partial_pointers(partials, task.partial, kv_head, problem.kv_heads, rows.member)
    tl.store(partial_ptr[:, None] + column[None, :], acc, mask=rows.exists[:, None] & (column < V_DIM)[None, :])


@triton.jit
def store_acc(problem, partials, results, task, kv_head, rows, acc, column, V_DIM: tl.constexpr):
    """These columns of the weighted sums, times `end_task`'s factor: to the output, or for the merge."""
    if task.splits > 1:
        store_partial(problem, partials, task, kv_head, rows, acc, column, V_DIM)
    else:
        store_output(results.out, rows, acc, column, V_DIM)
