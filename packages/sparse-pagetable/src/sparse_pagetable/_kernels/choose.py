"""Choose exactly the k best of the scores that one program holds in its registers."""

import triton
import triton.language as tl

from .._runtime.device_functions import LEAST_FLOAT32

# Interpolating finds the threshold of a smooth distribution in about 8 steps. Bisecting takes 20, but at most 32.
_GUESSES = tl.constexpr(12)


@triton.jit
def _rank(x, UNUSED_BITS: tl.constexpr):
    """A float32 as an integer of the same order, in which neighbouring scores differ by 1 and both zeros are 0."""
    magnitude = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> UNUSED_BITS
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def _score(rank, UNUSED_BITS: tl.constexpr):
    return ((tl.abs(rank) << UNUSED_BITS) | ((rank >> 31) << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _by_thread(x, THREADS: tl.constexpr):
    """`x` with each thread's scores in a row, if its quads are dealt out in turn. Any other layout is only slower.

    Rows are reduced as floats, which compare and add fastest. Integers then cross a warp in one instruction.
    """
    rounds = tl.reshape(x, [x.shape[0] // THREADS, THREADS, 4])
    return tl.reshape(tl.permute(rounds, (1, 0, 2)), [THREADS, 4 * x.shape[0] // THREADS])


@triton.jit
def _count(condition):
    return tl.sum(tl.sum(tl.where(condition, 1.0, 0.0), 1).to(tl.int32))


@triton.jit
def _thresholds(x, k, UNUSED_BITS: tl.constexpr):
    """Two scores, and how many reach each. Fewer than k reach the high one, and those between the two are tied.

    Unless the low one is reached by no more than k, in which case they need not be.
    """
    eligible = x >= LEAST_FLOAT32
    low, reached = tl.min(_rank(tl.min(tl.where(eligible, x, float("inf")), 1), UNUSED_BITS)), _count(eligible)
    high, above = tl.max(_rank(tl.max(tl.where(eligible, x, float("-inf")), 1), UNUSED_BITS)) + 1, 0
    step = 0
    while (reached > k) & (high > low + 1):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        share = (reached - k).to(tl.float32) / (reached - above).to(tl.float32)
        guess = _rank(_score(low, UNUSED_BITS) * (1 - share) + _score(high, UNUSED_BITS) * share, UNUSED_BITS)
        middle = tl.where(step < _GUESSES, tl.minimum(tl.maximum(guess, low + 1), high - 1), middle)
        count = _count(x >= _score(middle, UNUSED_BITS))
        low, reached = tl.where(count >= k, middle, low), tl.where(count >= k, count, reached)
        high, above = tl.where(count >= k, high, middle), tl.where(count >= k, above, count)
        step += 1
    return _score(low, UNUSED_BITS), reached, _score(high, UNUSED_BITS), above


@triton.jit
def write_best(x, quad, k, out_ptr, stride, UNUSED_BITS: tl.constexpr, THREADS: tl.constexpr):
    """Write `4 * quad[i] + j` for the k largest `x[i, j]`, in order, and return how many there are.

    Ties go to the first, and NaN and -inf are never chosen. `x` has at most 8,192 rows of four scores, whose last
    UNUSED_BITS bits are zero. Threads may still be reading `out` when this starts, and may read it once it returns.
    """
    low, reached, high, above = _thresholds(_by_thread(x, THREADS), k, UNUSED_BITS)
    # All from the high threshold up are chosen, and the first of those between the two. One scan counts both kinds.
    kinds = tl.where(x >= high, 1 << 16, tl.where(x >= low, 1, 0))
    before = tl.cumsum(tl.sum(kinds, 1), 0) - tl.sum(kinds, 1)
    place, room = (before >> 16) + tl.minimum(before & 0xFFFF, k - above), k - above - (before & 0xFFFF)
    # Column by column, since a store of all four would first pass them through shared memory.
    even, odd = tl.split(tl.reshape(kinds, [x.shape[0], 2, 2]))
    even, odd = tl.split(even), tl.split(odd)
    tl.debug_barrier()
    for j in tl.static_range(4):
        kind = odd[j // 2] if j % 2 else even[j // 2]
        chosen = (kind > 1) | ((kind == 1) & (room > 0))
        tl.store(out_ptr + place.to(tl.int64) * stride, 4 * quad + j, mask=chosen)
        place, room = place + chosen.to(tl.int32), room - (kind & 1)
    tl.debug_barrier()
    return tl.minimum(reached, k)
