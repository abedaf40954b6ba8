"""The rules that turn `q . k` into logits and logits into probabilities, for dense and paged kernels.

For key j and a query at position i: `logit = softcap * tanh(scale * q . k / softcap) - slope * |i - j| + mask`, and
-inf outside `i - window < j <= i`. An option that is None costs nothing.

Where `scale` is all there is to apply, the host passes it as `unit` instead. Logits are then counted in that unit,
and scaled for free on their way into `exp2`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .._checks import MAX_SOFTCAP, scale_or_default
from .._runtime.device_functions import INTERPRETED
from .._runtime.sizes import minimum
from .matrices import in_key_order


class LogitRows(NamedTuple):
    """What `logits_of` needs to know of a tile's rows. A field for an option that is None holds nothing of use."""

    k_len: Any
    position: Any
    last_key: Any  # that `causal` lets each row see
    lowest: Any  # of those
    highest: Any
    slope: Any
    start: Any  # of the keys that any row can see
    end: Any
    mask_ptr: Any  # to each row, or to one for all
    mask_exists: Any
    unmasked_start: Any  # of a range of keys that a padding mask leaves alone
    unmasked_end: Any


def logit_options(
    dim: int,
    scale: float | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    mask: torch.Tensor | None = None,
) -> dict[str, Any]:
    """The fields `scale`, `unit` and `softcap` of a kernel's problem."""
    scale = scale_or_default(scale, dim)
    only_scaled = alibi is None and softcap is None and (mask is None or mask.dtype == torch.bool)
    if only_scaled and (scale > 1e-30) & (scale < 1e30):
        return {"scale": None, "unit": scale, "softcap": None}
    return {"scale": scale, "unit": 1.0, "softcap": None if softcap is None else minimum(softcap, MAX_SOFTCAP)}


@triton.jit
def _tanh(x):
    if INTERPRETED:  # which has no libdevice
        result = tl.where(tl.abs(x) < 1e-4, x, (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32))
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def is_kept(mask):
    return mask.to(tl.float32) != float("-inf") if mask.dtype.is_floating() else mask != 0


@triton.jit
def biased(logits, first, column, position, slope, problem):
    """Apply the cap and ALiBi to the keys `first + column`."""
    if problem.softcap is not None:
        logits = problem.softcap * _tanh(logits * (1 / problem.softcap))
    if problem.alibi is not None:
        # Small differences stay exact, however long the context.
        distance = (position - first).to(tl.float32)[:, None] - column.to(tl.float32)[None, :]
        logits -= slope[:, None] * tl.abs(distance)
    return logits


@triton.jit
def masked(logits, first, row_ptr, row_exists, k_len, key_stride, RUN: tl.constexpr, HIDES_NAN: tl.constexpr = False):
    """Apply a boolean or additive mask. `row_ptr` has a pointer for each row, or one for all."""
    key = first + tl.arange(0, logits.shape[1])
    pointers = row_ptr[:, None] + key.to(tl.int64)[None, :] * key_stride
    mask = in_key_order(tl.load(pointers, mask=row_exists[:, None] & (key < k_len)[None, :], other=0), RUN)
    if mask.dtype.is_floating():
        if HIDES_NAN:
            logits = tl.where(is_kept(mask) & row_exists[:, None], logits, 0.0)
        logits += mask.to(tl.float32)
    else:
        logits = tl.where(mask != 0, logits, float("-inf"))
    return logits


@triton.jit
def bounded(logits, first, column, last_key, k_len, window, CAUSAL: tl.constexpr):
    """Give -inf to the keys `first + column` that are past the end, or that `causal` or `window` rule out."""
    if CAUSAL:  # no query lies past the last key
        level = (last_key - first)[:, None]
        visible = column[None, :] <= level
        if window is not None:
            visible &= column[None, :] > level - window
    else:
        visible = column[None, :] < k_len - first
    return tl.where(visible, logits, float("-inf"))


@triton.jit
def visible_keys(lowest, highest, k_len, window, CAUSAL: tl.constexpr, KEYS: tl.constexpr):
    """The range of keys that queries at positions `lowest` to `highest` can see. It starts at a whole tile."""
    start, end = k_len * 0, k_len
    if CAUSAL:
        end = tl.minimum(tl.maximum(highest + 1, 0), k_len)
        if window is not None:
            start = tl.maximum(lowest - window + 1, 0) // KEYS * KEYS
    return start, end


@triton.jit
def queries_that_see(first, q_len, offset, window, CAUSAL: tl.constexpr, KEYS: tl.constexpr):
    """The range of queries that can see the tile of keys from `first`. Query 0 is at position `offset`."""
    start, end = q_len * 0, q_len
    if CAUSAL:
        start = tl.maximum(first - offset, 0)
        if window is not None:
            end = tl.minimum(first.to(tl.int64) - offset + KEYS - 1 + window, q_len).to(tl.int32)
    return start, end


@triton.jit
def logits_of(products, first, column, rows, problem, CONFIG: tl.constexpr, RUN: tl.constexpr = 2):
    """The logits of a tile of `q . k` for the keys `first + column`. `column` is the `key_order` of RUN."""
    KEYS: tl.constexpr = products.shape[1]
    logits = products
    if problem.scale is not None:
        logits *= problem.scale
    logits = biased(logits, first, column, rows.position, rows.slope, problem)
    if problem.mask is not None:
        mask_ptr, stride = rows.mask_ptr, problem.mask.key_stride
        if not CONFIG.scans_mask or (first < rows.unmasked_start) | (first + KEYS > rows.unmasked_end):
            logits = masked(logits, first, mask_ptr, rows.mask_exists, rows.k_len, stride, RUN, CONFIG.has_padding_mask)
    if CONFIG.causal or not CONFIG.whole_tiles:
        # Most tiles lie within every row's bounds.
        on_an_edge = first + KEYS > (rows.lowest + 1 if CONFIG.causal else rows.k_len)
        if problem.window is not None:
            on_an_edge |= first <= rows.highest - problem.window
        if on_an_edge:
            logits = bounded(logits, first, column, rows.last_key, rows.k_len, problem.window, CONFIG.causal)
    return logits


@triton.jit
def softcap_slope(products, problem):
    """The derivative of the cap. The compiler shares its `tanh` with `logits_of`."""
    capped = _tanh(products * problem.scale * (1 / problem.softcap))
    return 1 - capped * capped
