# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""e2m1 arithmetic for kernels, on any GPU. Importing this needs Triton."""

import triton
import triton.language as tl

from .device_fp8 import corrected_quotient, reciprocal_of
from .device_functions import INTERPRETED

_ROUNDER = tl.constexpr(2.0**23)  # added to it, a small float is rounded to an integer in its last bits
_ROUNDER_BITS = tl.constexpr(0x4B000000)


@triton.jit
def _rounded(size, STEPS_PER_UNIT: tl.constexpr, FIRST_STEP: tl.constexpr):
    return (size * STEPS_PER_UNIT + (_ROUNDER + FIRST_STEP)).to(tl.int32, bitcast=True)


@triton.jit
def encode_fp4(x, scale):
    """The bytes of `x / scale`, for `[rows, groups, n]` values: round to nearest even and saturate. NaN becomes 6."""
    reciprocal = reciprocal_of(scale)
    size = tl.abs(corrected_quotient(x, scale[:, :, None], reciprocal))
    # The codes rise by two for each unit up to 2, by one up to 4 and then by a half, so they are the least of 3 lines.
    code = tl.minimum(tl.minimum(_rounded(size, 2.0, 0), _rounded(size, 1.0, 2)), _rounded(size, 0.5, 4))
    signed = x * reciprocal
    if INTERPRETED:  # on a GPU a product's NaN has no sign
        signed = tl.where(signed == signed, signed, 0.0)
    code = tl.minimum(code, _ROUNDER_BITS + 7) | (signed.to(tl.int32, bitcast=True) >> 28 & 8)
    even, odd = tl.split(tl.reshape(code, [x.shape[0], x.shape[1], x.shape[2] // 2, 2]))
    return (even + odd * 16).to(tl.uint8)


@triton.jit
def decode_fp4(bits):
    """The code in the last four bits of an int32, as float32."""
    # In a float32's fields the bits are too small by the difference in bias, subnormals included.
    return (((bits & 15) * (2**28 + 2**22)) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
