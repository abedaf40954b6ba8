"""The fp8 formats, and casts to them in plain PyTorch. `device_fp8` gives the same bytes in Triton."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
MIN_AMAX = 1e-4
# What quantising maps a group's largest magnitude to. The engines stop fnuz short of its 240.
QUANTIZED_AMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}


def to_fp8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to nearest even and saturate. A NaN loses its sign, as it does on a GPU."""
    largest = torch.finfo(dtype).max
    return torch.where(x.isnan(), torch.nan, x.clamp(-largest, largest)).to(dtype)


def quantize_rows(
    x: torch.Tensor, ue8m0: bool, dtype: torch.dtype, min_scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """fp8 values, and a float32 scale for each row along the last dimension."""
    x = x.float()
    magnitudes = x.abs().nan_to_num(0, torch.inf)
    amax = torch.nn.functional.pad(magnitudes, (0, 1), value=MIN_AMAX if min_scale is None else 0).amax(-1)
    # Given a Python number, torch would multiply by its reciprocal, which rounds differently.
    scales = amax / amax.new_full((), QUANTIZED_AMAX[dtype])
    scales = scales if min_scale is None else scales.clamp(min=min_scale)
    if ue8m0:  # any bit of the mantissa carries into the exponent
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return to_fp8(x / scales[..., None], dtype), scales
