"""Each row's log-sum-exp, entropy and largest logit, from one pass over the keys.

Beside its maximum and its sum of weights, a row keeps its moment: the sum of each weight times its base-2 logarithm.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, runtime_range, wait_for_earlier_kernels
from ..online_softmax import LOWEST_MAX, load_sinks, normalizer_of, with_sink
from ..vectors import at_least_one, sum_of_products
from .passes import split_by_thread, tile_of_logits
from .query_tile import load_query_tile, logit_rows, own_split

PARTIAL_WIDTH = tl.constexpr(3)
_LEAST_EXPONENT = tl.constexpr(-200.0)  # its weight is zero, like that of -inf, but their product is not NaN


class Results(NamedTuple):
    lse_ptr: Any
    entropy_ptr: Any
    max_logit_ptr: Any


@triton.jit
def _rebased(old_max, new_max, row_sum, moment, unit):
    """The sum and the moment against a larger maximum."""
    exponent = tl.maximum((old_max - new_max) * (unit * LOG2_E), _LEAST_EXPONENT)
    return row_sum * tl.exp2(exponent), (moment + row_sum * exponent) * tl.exp2(exponent)


@triton.jit
def _sums(start, end, problem, tile, rows, CONFIG: tl.constexpr):
    row_max = tl.full([CONFIG.rows], LOWEST_MAX, tl.float32)
    row_sums, moments = tl.zeros([CONFIG.rows, 4], tl.float32), tl.zeros([CONFIG.rows, 4], tl.float32)
    for done in runtime_range(0, at_least_one(end - start), CONFIG.keys, num_stages=CONFIG.stages):
        logits = tile_of_logits(start + done, problem, tile, rows, CONFIG.keys, CONFIG.mask_run, CONFIG)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sums, moments = _rebased(row_max[:, None], new_max[:, None], row_sums, moments, problem.unit)
        exponents = (logits - new_max[:, None]) * (problem.unit * LOG2_E)
        row_max, weights = new_max, tl.exp2(exponents)
        row_sums += tl.sum(tl.sum(split_by_thread(weights), 3), 1)
        # A split keeps each pair in one thread. That does the job of `sum_of_products` with no extra addition.
        even, odd = split_by_thread(weights * tl.maximum(exponents, _LEAST_EXPONENT)).split()
        moments += tl.sum(even + odd, 1)
    return row_max, tl.sum(row_sums, 1), tl.sum(moments, 1)


@triton.jit
def _store(results, row, exists, row_max, row_sum, moment, unit, sinks, head):
    lse, normalizer = row_max * unit + tl.log(row_sum), normalizer_of(row_max, row_sum, unit, sinks, head)
    if sinks is not None:
        lse = with_sink(lse, load_sinks(sinks, head, exists))
    entropy = tl.where(normalizer == 0, 0.0, -normalizer * (moment / LOG2_E + row_sum * tl.log(normalizer)))
    max_logit = tl.where(row_sum > 0, row_max * unit, tl.log(row_sum))  # -inf with nothing to attend, and NaN for NaN
    tl.store(results.lse_ptr + row, lse, mask=exists)
    tl.store(results.entropy_ptr + row, entropy, mask=exists)
    tl.store(results.max_logit_ptr + row, max_logit, mask=exists)


@triton.jit
def row_stats_kernel(problem, results, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, None, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    row_max, row_sum, moment = _sums(rows.start, rows.end, problem, tile, rows, CONFIG)
    _store(results, tile.row, tile.exists, row_max, row_sum, moment, problem.unit, problem.sinks, tile.head)


@triton.jit(do_not_specialize=["splits"])
def row_stats_split_kernel(problem, partials_ptr, splits, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, splits, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    split, start, end = own_split(rows.start, rows.end, splits, CONFIG)
    sums = _sums(start, end, problem, tile, rows, CONFIG)
    for i in tl.static_range(PARTIAL_WIDTH):
        tl.store(partials_ptr + (tile.row * splits + split) * PARTIAL_WIDTH + i, sums[i], mask=tile.exists)


@triton.jit(do_not_specialize=["splits", "q_len", "heads"])
def row_stats_merge_kernel(
    partials_ptr, splits, sinks, unit, q_len, heads, results, MAX_SPLITS: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS)
    partial_ptr, exists = partials_ptr + (row * splits + split) * PARTIAL_WIDTH, split < splits
    maxima = tl.load(partial_ptr, mask=exists, other=LOWEST_MAX)
    row_sums, moments = tl.load(partial_ptr + 1, mask=exists, other=0), tl.load(partial_ptr + 2, mask=exists, other=0)
    row_max = tl.max(maxima)
    row_sums, moments = _rebased(maxima, row_max, row_sums, moments, unit)
    row_sum, moment = sum_of_products(row_sums), sum_of_products(moments)
    _store(results, row, row >= 0, row_max, row_sum, moment, unit, sinks, row // q_len % heads)
