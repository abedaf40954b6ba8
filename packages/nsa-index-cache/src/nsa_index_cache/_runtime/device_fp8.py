# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""fp8 arithmetic for kernels, with the values held as uint8. Importing this needs Triton.

Without fp8 units, casts are done in integer arithmetic.
"""

import torch
import triton
import triton.language as tl

from .device_functions import INTERPRETED
from .fp8 import MIN_AMAX
from .gpu import cuda_arch

_E5M2, _FNUZ, _IN_HARDWARE = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)  # the flags of a FORMAT
_MIN_AMAX = tl.constexpr(MIN_AMAX)


def has_fp8_units(device: torch.device) -> bool:
    # sm_89 has them too, but Triton 3.4 casts through float16 there, which rounds twice.
    return cuda_arch(device) >= 90


def fp8_format(dtype: torch.dtype, device: torch.device) -> int:
    """The `FORMAT` that kernels take for a dtype on a device."""
    e5m2 = dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz)
    fnuz = dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    return int(_E5M2.value * e5m2 + _FNUZ.value * fnuz + _IN_HARDWARE.value * (not fnuz and has_fp8_units(device)))


def multiplies_fp8(format_: int) -> bool:
    """Whether `dot_operand` stays one byte wide in this `FORMAT`."""
    return bool(format_ & _IN_HARDWARE.value)


@triton.jit
def encode(x, FORMAT: tl.constexpr):
    """float32 to fp8 bytes: round to nearest even and saturate. NaN stays NaN."""
    if _IN_HARDWARE & FORMAT:
        code = x.to(tl.float8e5 if _E5M2 & FORMAT else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        MANTISSA: tl.constexpr = 2 if _E5M2 & FORMAT else 3
        BIAS: tl.constexpr = (15 if _E5M2 & FORMAT else 7) + (1 if _FNUZ & FORMAT else 0)
        LARGEST: tl.constexpr = 0x7F if _FNUZ & FORMAT else 0x7B if _E5M2 & FORMAT else 0x7E
        DROPPED: tl.constexpr = 23 - MANTISSA
        bits = x.to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)
        rounded = (magnitude + (2 ** (DROPPED - 1) - 1) + ((magnitude >> DROPPED) & 1)) >> DROPPED
        normal = tl.minimum(rounded - (127 - BIAS) * 2**MANTISSA, LARGEST)
        # Added to a float whose last bit is worth the least subnormal, a small value is rounded to a count of those.
        anchor = tl.full(x.shape, 2.0 ** (1 - BIAS + DROPPED), tl.float32)
        subnormal = (tl.abs(x) + anchor).to(tl.int32, bitcast=True) - anchor.to(tl.int32, bitcast=True)
        code = tl.where(tl.abs(x) < 2.0 ** (1 - BIAS), subnormal, normal)
        sign = (bits >> 24) & 0x80
        if _FNUZ & FORMAT:  # it has no negative zero; those bits are its NaN
            sign = tl.where(code == 0, 0, sign)
        code = tl.where(x != x, 0x80 if _FNUZ & FORMAT else 0x7F, code | sign).to(tl.uint8)
    return code


@triton.jit
def decode(code, FORMAT: tl.constexpr):
    """fp8 bytes to float32, exactly."""
    if _IN_HARDWARE & FORMAT:
        x = code.to(tl.float8e5 if _E5M2 & FORMAT else tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        MANTISSA: tl.constexpr = 2 if _E5M2 & FORMAT else 3
        BIAS: tl.constexpr = (15 if _E5M2 & FORMAT else 7) + (1 if _FNUZ & FORMAT else 0)
        wide = code.to(tl.int8, bitcast=True).to(tl.int32)  # which spreads the sign up to a float32's
        # In a float32's fields the bits are too small by the difference in bias, subnormals included.
        bits = (wide << (23 - MANTISSA)) & (0x7F * 2 ** (23 - MANTISSA) - 2**31)
        x = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)
        if _FNUZ & FORMAT:
            x = tl.where(wide == -128, float("nan"), x)
        elif _E5M2 & FORMAT:  # past the largest value lie infinity and NaN
            x = tl.where(tl.abs(x) > 57344.0, (bits | 0x7F800000).to(tl.float32, bitcast=True), x)
        else:
            x = tl.where(tl.abs(x) > 448.0, float("nan"), x)
    return x


@triton.jit
def dot_operand(code, FORMAT: tl.constexpr):
    """e4m3 bytes as `tl.dot` takes them: fp8 for fp8 units, else float16, which holds every value exactly."""
    if _IN_HARDWARE & FORMAT:
        x = code.to(tl.float8e4nv, bitcast=True)
    else:
        x = decode(code, FORMAT).to(tl.float16)
    return x


@triton.jit
def _reciprocal(scale):
    """With an axis for the values that each scale serves."""
    return tl.expand_dims(tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale), -1)


@triton.jit
def _quotient(x, scale, reciprocal):
    """`x / scale`, correctly rounded if nothing overflows or underflows (Brisebarre, Muller and Raina, 2004)."""
    if INTERPRETED:  # where `fma` rounds the product
        quotient = tl.where(reciprocal == 0, x * 0, tl.div_rn(x, scale))
    else:
        estimate = x * reciprocal
        excess = tl.fma(estimate, scale, x * -1.0)  # exact; the signs are chosen so that a zero keeps its own
        quotient = tl.fma(excess, reciprocal * -1.0, estimate)
    return quotient


@triton.jit
def encode_scaled(x, scale, FORMAT: tl.constexpr):
    """The fp8 bytes of `x / scale[:, None]`, for any scales, at the cost of one true division for a row."""
    # An extreme scale is first brought into the range where its reciprocal and the correction are exact.
    shift = tl.where(tl.abs(scale) < 2.0**-60, 2.0**64, tl.where(tl.abs(scale) > 2.0**60, 2.0**-64, 1.0))
    x, scale = x * shift[:, None], scale * shift
    reciprocal = _reciprocal(scale)
    quotient = _quotient(x, scale[:, None], reciprocal)
    # An infinity spoils the correction, and a negative scale the sign of a zero. Neither needs one.
    return encode(tl.where(tl.abs(quotient) > 0, quotient, x * reciprocal), FORMAT)


@triton.jit
def encode_quantized(x, scale, FORMAT: tl.constexpr, UE8M0: tl.constexpr):
    """`encode_scaled` in half the work, for the scales that `scale_for` gives these rows."""
    if UE8M0:
        quotient = x * _reciprocal(scale)
    else:  # a row with an infinity has a reciprocal of zero, which must not meet that infinity
        quotient = _quotient(x, tl.expand_dims(tl.minimum(scale, 2.0**127), -1), _reciprocal(scale))
    return encode(quotient, FORMAT)


@triton.jit
def row_amax(x, least=_MIN_AMAX):
    """The largest magnitude in each row, NaN aside, and no less than the floor that keeps a scale from being zero."""
    return tl.max(tl.where(tl.abs(x) > least, tl.abs(x), least), len(x.shape) - 1)


@triton.jit
def scale_for(amax, QUANTIZED_AMAX: tl.constexpr, UE8M0: tl.constexpr, min_scale=None):
    scale = tl.div_rn(amax, tl.full(amax.shape, QUANTIZED_AMAX, tl.float32))
    if min_scale is not None:
        scale = tl.maximum(scale, min_scale)
    if UE8M0:  # any bit of the mantissa carries into the exponent
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale
