"""The steps of an online softmax, and its end: sinks, normalisers, and what is stored of each row.

Dense and paged attention count logits in `unit`, which logits.py explains. Sparse attention counts them in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._checks import MAX_SINK
from .._runtime.checks import MAX_FLOAT32
from .._runtime.device_functions import LOG2_E, load_entry

# A row's maximum starts here and not at -inf, so that a row with nothing to attend has weights of zero and not NaN.
LOWEST_MAX = tl.constexpr(-MAX_FLOAT32)
_MAX_SINK = tl.constexpr(MAX_SINK)


class LseOutputs(NamedTuple):
    lse_ptr: Any
    max_logits_ptr: Any  # None, except for FlashMLA's drop-ins
    UNIT: float  # of the results, for 1 in base 2


@triton.jit
def finite_or_zero(row_max):
    """What to subtract from a row before `exp`: its maximum, unless it has nothing to attend."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def reciprocal_or_one(row_sum):
    """What to multiply a row by, so that one with nothing to attend stays zero."""
    return 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)


@triton.jit
def weight_of(logit, row_max, unit):
    """`exp(logit - row_max)`. Subtracting first keeps it right for huge logits, where one fused step would overflow."""
    return tl.exp2((logit - row_max) * (unit * LOG2_E))


@triton.jit
def softmax_step(logits, row_max, unit):
    """One tile of an online softmax: the new maximum, the tile's weights, and the factor for all earlier sums."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    return new_max, weight_of(logits, new_max[:, None], unit), weight_of(row_max, new_max, unit)


@triton.jit
def normalizer_of(row_max, row_sum, unit, sinks, head):
    """What turns a row's weights into probabilities: zero if it has nothing to attend."""
    denominator = row_sum
    if sinks is not None:
        denominator += tl.exp(load_entry(sinks, head).to(tl.float32) - row_max * unit)
    return tl.where(row_sum == 0, 0.0, 1 / denominator)


@triton.jit
def base_2_normalizer_of(row_max, row_sum, sinks, sink):
    """The same for a maximum in base 2, and a `sink` from `load_sinks`. With nothing to attend, it need not be zero."""
    if sinks is not None:
        row_sum += tl.exp2(sink * LOG2_E - finite_or_zero(row_max))
    return reciprocal_or_one(row_sum)


@triton.jit
def load_sinks(sinks, head, exists):
    """Without sinks, a scalar that nothing reads."""
    sink = 0.0
    if sinks is not None:
        sink = load_entry(sinks, head, mask=exists, other=0).to(tl.float32)
        sink = tl.where(sink > _MAX_SINK, _MAX_SINK, sink)
    return sink


@triton.jit
def with_sink(lse, sink):
    """Both are natural logarithms. In base 2, the most negative sinks would be -inf."""
    shift = finite_or_zero(tl.maximum(lse, sink))
    return shift + tl.log(tl.exp(lse - shift) + tl.exp(sink - shift))


@triton.jit
def store_stats(stats_ptr, row, exists, row_max, normalizer):
    """Each row's maximum and normaliser, if wanted. In one log-sum-exp, a huge maximum would hide the other."""
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, row_max, mask=exists)
        tl.store(stats_ptr + 2 * row + 1, normalizer, mask=exists)


@triton.jit
def load_stats(stats_ptr, row, exists):
    """Those of a row that does not exist give it probabilities of zero."""
    row_max = tl.load(stats_ptr + 2 * row, mask=exists, other=float("inf"))
    return row_max, tl.load(stats_ptr + 2 * row + 1, mask=exists, other=0)


@triton.jit
def store_lse(lse_outputs, row, exists, row_max, row_sum, largest, sinks, sink):
    """`largest` is the largest logit, which `row_max` may lag behind."""
    lse = (row_max + tl.log2(row_sum)) * lse_outputs.UNIT
    if lse_outputs.max_logits_ptr is not None:
        lse = tl.where(row_sum == 0, float("inf"), lse)
        tl.store(lse_outputs.max_logits_ptr + row, largest * lse_outputs.UNIT, mask=exists)
    elif sinks is not None:
        lse = with_sink(lse, sink)
    tl.store(lse_outputs.lse_ptr + row, lse, mask=exists)
