# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""e2m1 arithmetic for kernels, on any GPU. Importing this needs Triton."""

import triton
import triton.language as tl

from .device_functions import INTERPRETED

_ROUNDER = tl.constexpr(2.0**23)  # added to it, a small float is rounded to an integer in its last bits
_ROUNDER_BITS = tl.constexpr(0x4B000000)


@triton.jit
def _rounded(size, STEPS_PER_UNIT: tl.constexpr, FIRST_STEP: tl.constexpr):
    return (size * STEPS_PER_UNIT + (_ROUNDER + FIRST_STEP)).to(tl.int32, bitcast=True)


@triton.jit
def _quotient(x, scale):
    """Correctly rounded, for a scale of so few bits, from its reciprocal in two parts. An infinity may give NaN."""
    if INTERPRETED:  # where `fma` rounds the product
        quotient = tl.div_rn(x, scale)
    else:
        high = 1.0 / scale
        quotient = tl.fma(x, high, x * (tl.fma(-scale, high, 1.0) * high))
    return quotient


@triton.jit
def encode_fp4(x, scale):
    """An int32 of codes for each row of 8 `x / scale`: round to nearest even and saturate.

    The scale is an e4m3 value. If it is NaN, every code is 6.
    """
    size = tl.abs(_quotient(x, scale[:, None]))
    # The codes rise by two for each unit up to 2, by one up to 4 and then by a half, so they are the least of 3 lines.
    code = tl.minimum(tl.minimum(_rounded(size, 2.0, 0), _rounded(size, 1.0, 2)), _rounded(size, 0.5, 4))
    code = tl.minimum(code, _ROUNDER_BITS + 7) - _ROUNDER_BITS + (x.to(tl.int32, bitcast=True) >> 28 & 8)
    return tl.where(scale == scale, tl.sum(code << 4 * tl.arange(0, 8)[None, :], 1), 0x77777777)


@triton.jit
def decode_fp4(bits):
    """The code in the last four bits of an int32, as float32."""
    # In a float32's fields the bits are too small by the difference in bias, subnormals included.
    return (((bits & 15) * (2**28 + 2**22)) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
