"""The passes that a tile of rows can make over a range of keys.

`queries` is as `dot_vectors` takes it. `keys` and `values` are a start, and the strides between and within vectors.
`slope`, `mask` and `options` are for `logits_of`, and SHAPE is a `Shape`.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import LOG2_E, runtime_range
from .blocks import dot, dot_vectors, load_vectors
from .logits import LOWEST_PEAK, logits_of, weight_of
from .matrices import key_tile, store_tile

# Weights that sum to within this range neither overflowed nor lost anything that counts.
_LEAST_TOTAL, _GREATEST_TOTAL = tl.constexpr(2.0**-80), tl.constexpr(2.0**100)
_BEFORE_3_6 = tl.constexpr(triton.__version__.startswith(("3.4.", "3.5.")))


@triton.jit
def _tile_of_logits(
    first, queries, keys, slope, mask, options, KEYS: tl.constexpr, RUN: tl.constexpr, SHAPE: tl.constexpr
):
    key_ptr, exists = key_tile(keys[0], keys[1], first, options[0], KEYS, RUN, SHAPE.whole_tiles)
    products = dot_vectors(queries, (key_ptr, exists, keys[2], None), SHAPE.dim, SHAPE.dim_block, SHAPE.precision)
    return logits_of(products, first, slope, mask, options, SHAPE.causal, SHAPE.whole_tiles, RUN)


@triton.jit
def _tile_of_values(first, values, first_column, k_len, RUN: tl.constexpr, SHAPE: tl.constexpr):
    value_ptr, exists = key_tile(values[0], values[1], first, k_len, SHAPE.keys, RUN, SHAPE.whole_tiles)
    return load_vectors(value_ptr, exists, first_column, values[2], SHAPE.v_dim, SHAPE.v_block)


@triton.jit
def _by_thread(tile):
    """Four threads share a row. Each keeps a total of its own, so that a loop need not add across them."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 4, 2)


@triton.jit
def _at_least_one_tile(start, end):
    """If a loop could be skipped, Hopper's assembler might wait for each matrix instruction in turn."""
    end = tl.maximum(end, start + 1)
    tl.assume(end > start)
    return end


@triton.jit
def stream(start, end, queries, keys, values, first_column, slope, mask, options, unit, SHAPE: tl.constexpr):
    """Each row's peak logit, and against it the total of its weights and, given values, their weighted sum."""
    peak, totals = tl.full([SHAPE.rows], LOWEST_PEAK, tl.float32), tl.zeros([SHAPE.rows, 4], tl.float32)
    sums = tl.zeros([SHAPE.rows, SHAPE.v_block], tl.float32)
    for first in runtime_range(start, _at_least_one_tile(start, end), SHAPE.keys, num_stages=SHAPE.stages):
        logits = _tile_of_logits(first, queries, keys, slope, mask, options, SHAPE.keys, SHAPE.mask_run, SHAPE)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = weight_of(logits, new_peak[:, None], unit), weight_of(peak, new_peak, unit)[:, None]
        per_thread = decay
        if _BEFORE_3_6:  # the same values, reshaped as the totals are, or they would pass through shared memory
            per_thread = tl.max(tl.max(_by_thread(tl.broadcast_to(decay, SHAPE.rows, SHAPE.keys)), 3), 1)
        peak, totals = new_peak, totals * per_thread + tl.sum(tl.sum(_by_thread(weights), 3), 1)
        if values is not None:
            tile = _tile_of_values(first, values, first_column, options[0], SHAPE.mask_run, SHAPE)
            sums = dot(weights, tile, sums * decay, SHAPE.precision)
    return peak, tl.sum(totals, 1), sums


@triton.jit
def guess_total(start, end, queries, keys, slope, mask, options, unit, SHAPE: tl.constexpr):
    """Each row's total weight against a peak of zero, and whether that will do for all."""
    totals = tl.zeros([SHAPE.rows, 4], tl.float32)
    for first in runtime_range(start, _at_least_one_tile(start, end), SHAPE.first_keys, num_stages=SHAPE.stages):
        logits = _tile_of_logits(first, queries, keys, slope, mask, options, SHAPE.first_keys, SHAPE.mask_run, SHAPE)
        totals += tl.sum(tl.sum(_by_thread(tl.exp2(logits * (unit * LOG2_E))), 3), 1)
    total = tl.sum(totals, 1)
    in_range = (total > _LEAST_TOTAL) & (total < _GREATEST_TOTAL)
    return total, tl.min(tl.where(queries[1], in_range, True).to(tl.int32)) > 0


@triton.jit
def write_probs(
    start, end, queries, keys, values, first_column, slope, mask, options, unit, peak, peak_is_zero, factor, target,
    SHAPE: tl.constexpr,
):  # fmt: skip
    """Store each weight times its row's `factor`, and given values, return their weighted sum.

    `target` is the matrix, its rows' offsets and which of them to write.
    """
    sums = tl.zeros([SHAPE.rows, SHAPE.v_block], tl.float32)
    log_factor = tl.log2(factor)[:, None] + SHAPE.boost
    for first in runtime_range(start, end, SHAPE.keys, num_stages=SHAPE.stages):
        first = tl.multiple_of(first, SHAPE.keys)
        logits = _tile_of_logits(first, queries, keys, slope, mask, options, SHAPE.keys, SHAPE.probs_run, SHAPE)
        if not peak_is_zero:
            logits -= peak[:, None]
        if target[0].dtype.element_ty == tl.float32:
            probs = tl.exp2(logits * (unit * LOG2_E)) * factor[:, None]
        else:  # one instruction fewer, and exact enough
            probs = tl.exp2(logits * (unit * LOG2_E) + log_factor)
        if values is not None:
            tile = _tile_of_values(first, values, first_column, options[0], SHAPE.probs_run, SHAPE)
            sums = dot(probs, tile, sums, SHAPE.precision)
        if SHAPE.boost:
            probs *= 0.5**SHAPE.boost
        store_tile(target[0], target[1], target[2], first, options[0], probs, SHAPE.probs_run, SHAPE.align)
    return sums * 0.5**SHAPE.boost


@triton.jit
def write_zeros(start, end, k_len, target, SHAPE: tl.constexpr):
    """In the tiles that start within this range."""
    zeros = tl.zeros([SHAPE.rows, SHAPE.keys], tl.float32)
    for tile in runtime_range(tl.cdiv(start, SHAPE.keys), tl.cdiv(end, SHAPE.keys)):
        store_tile(target[0], target[1], target[2], tile * SHAPE.keys, k_len, zeros, 2, SHAPE.align)
