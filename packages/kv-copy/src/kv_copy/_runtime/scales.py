# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The scale of an fp8 cache, which holds `x / scale`."""

from numbers import Real

import torch

from .checks import FLOAT_DTYPES, MAX_FLOAT32, TINY_FLOAT32, check_dtype, check_tensor
from .fp8 import FP8_DTYPES
from .sizes import current_value

Scale = float | torch.Tensor | None


def held_dtype(name: str, cache: torch.Tensor, cache_dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of a cache's values."""
    if cache_dtype is None:
        return cache.dtype
    check_dtype("cache_dtype", cache_dtype, FP8_DTYPES)
    check_dtype(name, cache.dtype, [cache_dtype, torch.uint8])
    return cache_dtype


def check_scale(
    name: str, scale: float | torch.Tensor, cache: torch.Tensor, held: torch.dtype, row: tuple[int, ...]
) -> None:
    if not isinstance(scale, torch.Tensor):
        if not isinstance(current_value(scale), Real) or isinstance(scale, bool):
            raise TypeError(f"{name} must be a float or a torch.Tensor, got {type(scale).__name__}")
        if not TINY_FLOAT32 <= scale <= MAX_FLOAT32:
            raise ValueError(f"{name} must be positive and within float32's normal range, got {scale}")
    if held not in FP8_DTYPES:
        hint = "; pass cache_dtype to say which fp8 format its bytes hold" if held == torch.uint8 else ""
        raise TypeError(f"{name} must be None unless the cache is fp8, got one for a cache of {held}{hint}")
    if isinstance(scale, torch.Tensor):
        per_head = [row[:-1]] if len(row) == 2 and row[0] != 1 else []
        check_tensor(name, scale, [], [1], *per_head, dtypes=FLOAT_DTYPES, device=cache.device)
