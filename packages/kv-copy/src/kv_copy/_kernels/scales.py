"""The scale of an fp8 cache as a kernel takes it: a float, or a pointer and a stride between heads."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_fp8 import fp8_format
from .._scales import Scale


def scale_arguments(scale: Scale, cache: torch.Tensor, cache_dtype: torch.dtype | None) -> dict[str, Any]:
    stride = None
    if isinstance(scale, torch.Tensor):
        stride = scale.stride(0) if scale.numel() > 1 else 0
    held = None if scale is None else fp8_format(cache_dtype or cache.dtype, cache.device)
    return {"SCALE_STRIDE": stride, "FORMAT": held}


@triton.jit
def head_scales(scale, head, SCALE_STRIDE: tl.constexpr):
    if SCALE_STRIDE is None:
        scales = tl.zeros(head.shape, tl.float32) + scale
    else:
        scales = tl.load(scale + head.to(tl.int64) * SCALE_STRIDE).to(tl.float32)
    return scales
