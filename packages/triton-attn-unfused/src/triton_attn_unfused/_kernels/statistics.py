"""The end of a softmax, from a row's maximum in base 2 and its sum of weights. Only here does the sink join in."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._checks import MAX_SINK
from .._runtime.device_functions import LOG2_E, load_entry
from .vectors import finite_or_zero, reciprocal_or_one

_MAX_SINK = tl.constexpr(MAX_SINK)


class Statistics(NamedTuple):
    lse_ptr: Any
    max_logits_ptr: Any  # None, unless the statistics are FlashMLA's
    UNIT: float  # of the results, for 1 in base 2


@triton.jit
def load_sinks(sinks, head, exists):
    """Without sinks, a scalar that nothing reads."""
    sink = 0.0
    if sinks is not None:
        sink = load_entry(sinks, head, mask=exists, other=0).to(tl.float32)
        sink = tl.where(sink > _MAX_SINK, _MAX_SINK, sink)
    return sink


@triton.jit
def normalizer_of(row_max, row_sum, sinks, sink):
    """What turns weights into probabilities."""
    if sinks is not None:
        row_sum += tl.exp2(sink * LOG2_E - finite_or_zero(row_max))
    return reciprocal_or_one(row_sum)


@triton.jit
def with_sink(lse, sink):
    """Both are natural logarithms. In base 2, the most negative sinks would be -inf."""
    shift = finite_or_zero(tl.maximum(lse, sink))
    return shift + tl.log(tl.exp(lse - shift) + tl.exp(sink - shift))


@triton.jit
def store_statistics(statistics, row, exists, row_max, row_sum, largest, sinks, sink):
    """`largest` is the largest logit, which `row_max` may lag behind."""
    lse = (row_max + tl.log2(row_sum)) * statistics.UNIT
    if statistics.max_logits_ptr is not None:
        lse = tl.where(row_sum == 0, float("inf"), lse)
        tl.store(statistics.max_logits_ptr + row, largest * statistics.UNIT, mask=exists)
    elif sinks is not None:
        lse = with_sink(lse, sink)
    tl.store(statistics.lse_ptr + row, lse, mask=exists)
