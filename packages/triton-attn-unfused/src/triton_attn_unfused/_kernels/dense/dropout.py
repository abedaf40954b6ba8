"""Dropout's mask for a tile. `_dropout.py` defines it."""

import triton
import triton.language as tl

from ... import _dropout

_KEY_STEP, _RANDOM_BITS = tl.constexpr(_dropout.KEY_STEP), tl.constexpr(_dropout.RANDOM_BITS)
_FIRST, _SECOND = tl.constexpr(_dropout.FIRST_MULTIPLIER), tl.constexpr(_dropout.SECOND_MULTIPLIER)


@triton.jit
def load_seeds(problem, row, exists):
    """Without dropout, a scalar that nothing reads."""
    seeds = 0
    if problem.dropout is not None:
        seeds = tl.load(problem.seeds_ptr + row, mask=exists, other=0).to(tl.uint32)
    return seeds


@triton.jit
def with_zeros_for_dropped(tile, seeds, key, problem):
    if problem.dropout is not None:
        bits = seeds[:, None] + (key.to(tl.uint32) * _KEY_STEP)[None, :]
        bits = (bits ^ bits >> 16) * _FIRST
        bits = (bits ^ bits >> 15) * _SECOND
        # At a rate of 1 this overflows and keeps all, but then their scale is zero.
        threshold = (tl.cast(problem.dropout, tl.float32) * 2**_RANDOM_BITS).to(tl.uint32) << 32 - _RANDOM_BITS
        tile = tl.where(bits >= threshold, tile, 0.0)
    return tile


@triton.jit
def times_survivor_scale(tile, problem):
    """Multiply by 1 / (1 - rate). This is separate from masking because a scaled float16 weight could overflow."""
    if problem.dropout is not None:
        kept = 1 - tl.cast(problem.dropout, tl.float32)
        tile *= tl.where(kept > 0, 1 / kept, 0.0)
    return tile
