# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Support for adapters that carry another project's names."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Returns = TypeVar("Returns")


def renaming(**their_names: str) -> Callable[[Callable[Parameters, Returns]], Callable[Parameters, Returns]]:
    """Make a refusal, which starts with the name of our parameter, start with the adapter's name for it."""

    def decorate(adapter: Callable[Parameters, Returns]) -> Callable[Parameters, Returns]:
        @wraps(adapter)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returns:
            try:
                return adapter(*args, **kwargs)
            except (TypeError, ValueError) as error:
                name, _, rest = str(error).partition(" ")
                if name in their_names:
                    error.args = (f"{their_names[name]} {rest}",)
                raise

        return call

    return decorate


def engine_fp8_dtype(cache: torch.Tensor) -> torch.dtype:
    """The e4m3 format that vLLM means by "fp8": the cache's own if it has one, else the one its GPU computes in."""
    if getattr(cache, "dtype", None) in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        return cache.dtype
    on_rocm = torch.version.hip is not None and getattr(cache, "is_cuda", False)
    if on_rocm and torch.cuda.get_device_properties(cache.device).gcnArchName.startswith("gfx94"):
        return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn
