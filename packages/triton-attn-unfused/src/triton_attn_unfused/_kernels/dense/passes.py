"""The passes that a `QueryTile` can make over a range of keys."""

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, runtime_range
from ..._runtime.gpu import TRITON_RELEASE
from ..logits import is_kept, logits_of
from ..matrices import key_order, key_tile, store_tile
from ..online_softmax import LOWEST_MAX, normalizer_of, softmax_step
from ..vectors import Vectors, at_least_one, dot, dot_vectors, has_nan, load_vectors
from .dropout import times_survivor_scale, with_zeros_for_dropped

# Weights that sum to within this range neither overflowed nor lost anything that counts.
_LEAST_SUM, _GREATEST_SUM = tl.constexpr(2.0**-80), tl.constexpr(2.0**100)
_BEFORE_3_6 = tl.constexpr(TRITON_RELEASE < (3, 6))


@triton.jit
def tile_of_logits(first, problem, tile, rows, KEYS: tl.constexpr, RUN: tl.constexpr, CONFIG: tl.constexpr):
    key_ptr, exists = key_tile(tile.k_ptr, problem.k.seq_stride, first, rows.k_len, KEYS, RUN, CONFIG.whole_tiles)
    queries = Vectors(tile.q_ptr, tile.exists, problem.q.dim_stride, tile.q)
    keys = Vectors(key_ptr, exists, problem.k.dim_stride, None)
    products = dot_vectors(queries, keys, CONFIG.dim, CONFIG.dim_block, CONFIG.precision)
    return logits_of(products, first, key_order(KEYS, RUN), rows, problem, CONFIG, RUN)


@triton.jit
def keys_that_are_not_padding(problem, batch, first, k_len, KEYS: tl.constexpr, RUN: tl.constexpr):
    row_ptr = problem.mask.ptr + batch * problem.mask.batch_stride
    mask_ptr, in_row = key_tile(row_ptr, problem.mask.key_stride, first, k_len, KEYS, RUN, False)
    return in_row & is_kept(tl.load(mask_ptr, mask=in_row))


@triton.jit
def _tile_of_values(first, problem, tile, k_len, RUN: tl.constexpr, SKIPS_PADDING: tl.constexpr, CONFIG: tl.constexpr):
    value_ptr, exists = key_tile(tile.v_ptr, problem.v.seq_stride, first, k_len, CONFIG.keys, RUN, CONFIG.whole_tiles)
    if SKIPS_PADDING:
        exists = keys_that_are_not_padding(problem, tile.batch, first, k_len, CONFIG.keys, RUN)
    return load_vectors(value_ptr, exists, tile.first_column, problem.v.dim_stride, CONFIG.v_dim, CONFIG.v_block)


@triton.jit
def split_by_thread(tile):
    """Four threads share a row. Each keeps a sum of its own, so that a loop need not add across them."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 4, 2)


@triton.jit
def _sum_by_halves(tile):
    """Each row's sum, as one column. `tl.sum` of more than two numbers follows the layout that the compiler chose."""
    for _ in tl.static_range(8):
        if tile.shape[1] > 1:
            tile = tl.sum(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2), 1)
    return tile


@triton.jit
def _softmax_pass(
    start, end, problem, tile, rows, WEIGH_VALUES: tl.constexpr, SKIPS_PADDING: tl.constexpr, CONFIG: tl.constexpr
):
    row_max, row_sums = tl.full([CONFIG.rows], LOWEST_MAX, tl.float32), tl.zeros([CONFIG.rows, 4], tl.float32)
    acc = tl.zeros([CONFIG.rows, CONFIG.v_block], tl.float32)
    STAGES: tl.constexpr = 1 if SKIPS_PADDING else CONFIG.stages
    for done in runtime_range(0, at_least_one(end - start), CONFIG.keys, num_stages=STAGES):
        first = start + done
        logits = tile_of_logits(first, problem, tile, rows, CONFIG.keys, CONFIG.mask_run, CONFIG)
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        per_thread = rescale[:, None]
        if _BEFORE_3_6:  # the same values, reshaped as the sums are, or they would pass through shared memory
            per_thread = tl.max(tl.max(split_by_thread(tl.broadcast_to(per_thread, CONFIG.rows, CONFIG.keys)), 3), 1)
        added = _sum_by_halves(weights) if CONFIG.sums_in_order else tl.sum(tl.sum(split_by_thread(weights), 3), 1)
        row_sums = row_sums * per_thread + added
        if WEIGH_VALUES and CONFIG.v_dim:
            values = _tile_of_values(first, problem, tile, rows.k_len, CONFIG.mask_run, SKIPS_PADDING, CONFIG)
            weights = with_zeros_for_dropped(
                weights, tile.seeds, first + key_order(CONFIG.keys, CONFIG.mask_run), problem
            )
            acc = dot(weights, values, acc * rescale[:, None], CONFIG.precision)
    return row_max, tl.max(row_sums, 1) if CONFIG.sums_in_order else tl.sum(row_sums, 1), acc


@triton.jit
def online_softmax(start, end, problem, tile, rows, CONFIG: tl.constexpr):
    """Each row's largest logit, and against it the sum of its weights and their weighted sum of values."""
    row_max, row_sum, acc = _softmax_pass(start, end, problem, tile, rows, True, False, CONFIG)
    # A weight of zero does not hide NaN. Skipping padded values costs a fifth more, so it is left to a second try.
    if CONFIG.has_padding_mask and CONFIG.v_dim > 0 and has_nan(acc):
        row_max, row_sum, acc = _softmax_pass(start, end, problem, tile, rows, True, True, CONFIG)
    return row_max, row_sum, times_survivor_scale(acc, problem)


@triton.jit
def _sum_against_zero(problem, tile, rows, CONFIG: tl.constexpr):
    """Each row's sum of weights against a maximum of zero, and whether that will do for all."""
    row_sums = tl.zeros([CONFIG.rows, 4], tl.float32)
    for done in runtime_range(0, at_least_one(rows.end - rows.start), CONFIG.first_keys, num_stages=CONFIG.stages):
        logits = tile_of_logits(rows.start + done, problem, tile, rows, CONFIG.first_keys, CONFIG.mask_run, CONFIG)
        row_sums += tl.sum(tl.sum(split_by_thread(tl.exp2(logits * (problem.unit * LOG2_E))), 3), 1)
    row_sum = tl.sum(row_sums, 1)
    in_range = (row_sum > _LEAST_SUM) & (row_sum < _GREATEST_SUM)
    return row_sum, tl.min(tl.where(tile.exists, in_range, True).to(tl.int32)) > 0


@triton.jit
def softmax_stats(problem, tile, rows, CONFIG: tl.constexpr):
    """Each row's maximum and normaliser, and whether zero stands in for every maximum.

    Ordinary logits need no maximum to stay in range, and a pass without one is faster. So that is tried first.
    """
    row_max, row_sum, max_is_zero = tl.zeros([CONFIG.rows], tl.float32), tl.zeros([CONFIG.rows], tl.float32), False
    if CONFIG.try_zero_max:
        row_sum, max_is_zero = _sum_against_zero(problem, tile, rows, CONFIG)
    if not max_is_zero:
        row_max, row_sum, _ = _softmax_pass(rows.start, rows.end, problem, tile, rows, False, False, CONFIG)
    return row_max, normalizer_of(row_max, row_sum, problem.unit, problem.sinks, tile.head), max_is_zero


@triton.jit
def _write_zeros(start, end, probs_ptr, tile, k_len, CONFIG: tl.constexpr):
    """In the tiles of keys that start within this range."""
    zeros = tl.zeros([CONFIG.rows, CONFIG.keys], tl.float32)
    start = tl.cdiv(start, CONFIG.keys) * CONFIG.keys
    for done in runtime_range(0, end - start, CONFIG.keys):
        store_tile(probs_ptr, tile.row * k_len, tile.is_owned, start + done, k_len, zeros, 2, CONFIG.align)


@triton.jit
def _probs_pass(
    start, end, probs_ptr, problem, tile, rows, row_max, normalizer, max_is_zero, SKIPS_PADDING: tl.constexpr,
    CONFIG: tl.constexpr,
):  # fmt: skip
    offsets, acc = tile.row * rows.k_len, tl.zeros([CONFIG.rows, CONFIG.v_block], tl.float32)
    log_normalizer = tl.log2(normalizer)[:, None] + CONFIG.probs_scale_log2
    STAGES: tl.constexpr = 1 if SKIPS_PADDING else CONFIG.stages
    for done in runtime_range(0, end - start, CONFIG.keys, num_stages=STAGES):
        first = tl.multiple_of(start + done, CONFIG.keys)
        logits = tile_of_logits(first, problem, tile, rows, CONFIG.keys, CONFIG.probs_run, CONFIG)
        if not max_is_zero:
            logits -= row_max[:, None]
        if probs_ptr.dtype.element_ty == tl.float32:
            probs = tl.exp2(logits * (problem.unit * LOG2_E)) * normalizer[:, None]
        else:  # one instruction fewer, and exact enough
            probs = tl.exp2(logits * (problem.unit * LOG2_E) + log_normalizer)
        probs = with_zeros_for_dropped(probs, tile.seeds, first + key_order(CONFIG.keys, CONFIG.probs_run), problem)
        if CONFIG.v_dim:
            values = _tile_of_values(first, problem, tile, rows.k_len, CONFIG.probs_run, SKIPS_PADDING, CONFIG)
            acc = dot(probs, values, acc, CONFIG.precision)
        if CONFIG.probs_scale_log2:
            probs *= 0.5**CONFIG.probs_scale_log2
        probs = times_survivor_scale(probs, problem)
        store_tile(probs_ptr, offsets, tile.is_owned, first, rows.k_len, probs, CONFIG.probs_run, CONFIG.align)
    return times_survivor_scale(acc * 0.5**CONFIG.probs_scale_log2, problem)


@triton.jit
def write_probs(low, high, probs_ptr, problem, tile, rows, row_max, normalizer, max_is_zero, CONFIG: tl.constexpr):
    """Store the probabilities of keys `low:high`, given `softmax_stats`, and return their weighted sum of values."""
    start, end = tl.minimum(tl.maximum(rows.start, low), high), tl.minimum(tl.maximum(rows.end, low), high)
    acc = _probs_pass(start, end, probs_ptr, problem, tile, rows, row_max, normalizer, max_is_zero, False, CONFIG)
    if CONFIG.has_padding_mask and CONFIG.v_dim > 0 and has_nan(acc):
        acc = _probs_pass(start, end, probs_ptr, problem, tile, rows, row_max, normalizer, max_is_zero, True, CONFIG)
    if problem.window is not None or CONFIG.scans_mask:
        _write_zeros(low, start, probs_ptr, tile, rows.k_len, CONFIG)
    if CONFIG.causal or CONFIG.scans_mask:
        _write_zeros(end, high, probs_ptr, tile, rows.k_len, CONFIG)
    return acc
