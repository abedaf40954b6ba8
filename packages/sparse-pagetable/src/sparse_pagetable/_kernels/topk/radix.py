"""Choose exactly the k best of the scores that one program holds in its registers, by radix selection."""

import triton
import triton.language as tl

from ..._runtime.device_functions import INTERPRETED
from .bitmaps import Bitmap, count_bits, lowest_bits, sums_before, to_words
from .shared_memory import histogram

_NEG_INF = tl.constexpr(0xFF800000)  # the key of -inf, which starts a bin of any first digit of 9 bits or more


@triton.jit
def _keys(x):
    """float32 scores as uint32 keys, of which the least is the best. NaN gets the key of -inf, and -0.0 that of 0.0."""
    if INTERPRETED:  # where a maximum may keep NaN
        x = tl.where(x == x, x, float("-inf"))
    bits = (0.0 - tl.maximum(x, float("-inf"))).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _keys_with_nan_first(x, ON_NVIDIA: tl.constexpr):
    """The same, but that NaN gets the least key. -inf keeps its own."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)
    if not ON_NVIDIA:  # on NVIDIA GPUs, adding 0.0 already turns every NaN into 0x7FFFFFFF
        bits = tl.where(x == x, bits, 0x7FFFFFFF)
    return (bits ^ (~(bits >> 31) & 0x7FFFFFFF)).to(tl.uint32, bitcast=True)


@triton.jit
def _last_bin(digits, wanted, address, DIGIT_BITS: tl.constexpr):
    """Find the bin of the last of the `wanted` least digits.

    Return it, how many of them it holds, whether it holds others too, and whether most digits lie in or beside it.
    """
    counts = histogram(digits.to(tl.int32), address, 2**DIGIT_BITS)
    in_quad = counts[0] + counts[1] + counts[2] + counts[3]
    wanted -= sums_before(in_quad)
    # One reduction finds all four: the digit from bit 16 up, a count under 16,384 from bit 2 up, and the two flags.
    first, found = (tl.arange(0, in_quad.shape[0]) << 18) + tl.where(in_quad > digits.numel // 2, 2, 0), wanted * 0
    for i in tl.static_range(4):
        found = tl.where(wanted > 0, first + (i << 16) + (wanted << 2) + (wanted < counts[i]).to(tl.int32), found)
        wanted -= counts[i]
    found = tl.max(found)
    return (found >> 16).to(tl.uint32), (found & 0xFFFF) >> 2, (found & 1) > 0, (found & 2) > 0


@triton.jit
def _tightened(keys, low, shift):
    """The shortest range that starts at the least key of this one and holds them all. It may hold greater keys too."""
    last = low + ((1 << shift) - 1)
    least, greatest = low + tl.min(tl.min(keys - low, 0)), last - tl.min(tl.min(last - keys, 0))
    exponent = (greatest - least).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return least, tl.maximum(exponent - 126, 0).to(tl.uint32)


@triton.jit
def choose_best(x, k, address, DIGIT_BITS: tl.constexpr, UNUSED_BITS: tl.constexpr, RANKS_ALL: tl.constexpr):
    """The bitmap of a tile's k largest scores. Ties go to the first.

    NaN and -inf are never chosen, except with RANKS_ALL, where NaN is the largest. The last UNUSED_BITS bits of every
    score are zero.
    """
    if RANKS_ALL:
        keys = _keys_with_nan_first(x, address is not None)
    else:
        keys = _keys(x)
    NEVER: tl.constexpr = _NEG_INF + 1 if RANKS_ALL else _NEG_INF  # the least key that is never chosen
    # The last key to choose is one of the `2 ** shift` from `low` on. Each histogram settles one more digit of it.
    k, shift = tl.minimum(k, x.numel), tl.full([], 32 - DIGIT_BITS, tl.uint32)
    digit, wanted, has_more, crowded = _last_bin(keys >> shift, k, address, DIGIT_BITS)
    low = digit << shift
    if has_more & crowded & (low < _NEG_INF):  # nearly equal scores share their next digits too
        low, shift = _tightened(keys, low, shift)
    while has_more & (shift > UNUSED_BITS) & (low < _NEG_INF):
        offsets = tl.minimum(keys - low, 1 << shift)  # all other keys share the digit after the last
        shift -= tl.minimum(shift, DIGIT_BITS)
        digit, wanted, has_more, crowded = _last_bin(offsets >> shift, wanted, address, DIGIT_BITS)
        low += digit << shift

    best = to_words(keys <= tl.minimum(low + ((1 << shift) - 1), NEVER - 1))
    if has_more & (low < NEVER):  # the range now holds only equal keys
        better = tl.zeros_like(best)
        if wanted < k:
            better = to_words(keys < low)
        best = better | lowest_bits(best ^ better, wanted - sums_before(count_bits(best ^ better)))
    ends = sums_before(count_bits(best)) + count_bits(best)
    return Bitmap(best, ends, tl.full([], x.shape[0], tl.int32), k - tl.where(low < NEVER, 0, wanted))
