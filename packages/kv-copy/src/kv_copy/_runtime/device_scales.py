# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The scale of an fp8 cache as a kernel takes it. Importing this needs Triton."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .device_fp8 import fp8_format
from .scales import Scale


class Scaling(NamedTuple):
    scale: Any  # a float, or a pointer
    IS_FLOAT: bool
    HEAD_STRIDE: int
    FORMAT: int


def scaling_of(scale: Scale, cache: torch.Tensor, cache_dtype: torch.dtype | None) -> Scaling | None:
    if scale is None:
        return None
    stride = scale.stride(0) if isinstance(scale, torch.Tensor) and scale.numel() > 1 else 0
    return Scaling(
        scale, not isinstance(scale, torch.Tensor), stride, fp8_format(cache_dtype or cache.dtype, cache.device)
    )


@triton.jit
def head_scales(scaling, head):
    if scaling.IS_FLOAT:
        scales = tl.zeros(head.shape, tl.float32) + scaling.scale
    else:
        scales = tl.load(scaling.scale + head.to(tl.int64) * scaling.HEAD_STRIDE).to(tl.float32)
    return scales
