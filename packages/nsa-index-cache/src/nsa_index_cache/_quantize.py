"""Quantising keys to fp8, into tensors or straight into their pages."""

from typing import Annotated

import torch

from ._checks import check_cache
from ._pages import KEY_DTYPES
from ._runtime.backend import Backend
from ._runtime.checks import (
    FLOAT_DTYPES,
    MAX_ROW_ELEMENTS,
    check_bool,
    check_dtype,
    check_slots_to_write,
    check_tensor,
    check_writable,
)
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Free, WrittenCache
from ._runtime.plan import Result


def _check_format(ue8m0: bool, dtype: torch.dtype) -> None:
    check_bool("ue8m0", ue8m0)
    check_dtype("dtype", dtype, KEY_DTYPES)


@operation(for_gradient="pass the gradient straight through, as in x + (dequantised - x).detach()")
def quantize_op(x: Annotated[torch.Tensor, Free(slice(-1))], ue8m0: bool, dtype: torch.dtype) -> tuple[Result, Result]:
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    if x.ndim == 0 or x.shape[-1] > MAX_ROW_ELEMENTS:
        raise ValueError(f"x must have shape [..., dim] with dim at most {MAX_ROW_ELEMENTS}, got {list(x.shape)}")
    _check_format(ue8m0, dtype)
    return Result("values", tuple(x.shape), dtype), Result("scales", tuple(x.shape[:-1]), torch.float32)


def quantize(
    x: torch.Tensor,
    *,
    ue8m0: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise keys or queries to fp8, with one scale for each row along the last dimension.

    With `amax` a row's largest magnitude, `scale = max(amax, 1e-4) / 448` and `value = x / scale`. Both divisions are
    correctly rounded in float32, and the cast to fp8 rounds to nearest even. A NaN stays NaN, and does not count
    towards `amax`. An infinity makes its row's scale infinite.

    Args:
        x: float16, bfloat16 or float32 `[..., dim]`, with `dim` at most 2^30.
        ue8m0: whether to round each scale up to a power of two, before `x` is divided by it.
        dtype: `float8_e4m3fn` or `float8_e4m3fnuz`. For the second, 224 takes the place of 448.
        out: a pair to hold the results: `[..., dim]` in `dtype`, and float32 `[...]`. If one of the two is None, that
            part is not written, and is returned as None.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The values, `[..., dim]` in `dtype`, and their scales, float32 `[...]`.
    """
    return quantize_op(x, ue8m0, dtype, out, backend)


@operation()
def quantize_store_op(
    cache: WrittenCache, slots: Batched, keys: Batched, ue8m0: bool, dtype: torch.dtype, skip_slot: int | None
) -> None:
    check_tensor("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    check_tensor("keys", keys, [slots.shape[0], "head_dim"], dtypes=FLOAT_DTYPES, device=cache.device)
    check_cache("cache", cache, keys.shape[1])
    check_writable("cache", cache)
    _check_format(ue8m0, dtype)


def quantize_store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor,
    *,
    ue8m0: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Quantise keys and write them with their scales to their slots: `quantize` and `store` in one launch.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]`, or the same bytes in vLLM's or DeepGEMM's shape.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        keys: float16, bfloat16 or float32 `[tokens, head_dim]`.
        ue8m0: whether to round each scale up to a power of two.
        dtype: the dtype in which to store the keys, `float8_e4m3fn` or `float8_e4m3fnuz`, as in `quantize`.
        skip_slot: a reserved slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    quantize_store_op(cache, slots, keys, ue8m0, dtype, skip_slot, backend)
