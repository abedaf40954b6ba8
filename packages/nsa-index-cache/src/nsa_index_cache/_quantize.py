"""Quantising keys to fp8, into tensors or straight into their pages."""

import torch

from . import reference
from ._checks import check_quantize, check_quantize_store
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_quantize: Operation[tuple[torch.Tensor, torch.Tensor]] = Operation(
    "quantize",
    "Tensor x",
    "bool ue8m0, ScalarType dtype",
    results=2,
    check=check_quantize,
    plan="quantize.plan_quantize",
    reference=reference.quantize,
)
_quantize_store: Operation[None] = Operation(
    "quantize_store",
    "Tensor(a!) cache, Tensor slots, Tensor keys",
    "bool ue8m0, ScalarType dtype, SymInt? skip_slot",
    check=check_quantize_store,
    plan="quantize.plan_quantize_store",
    reference=reference.quantize_store,
)


def quantize(
    x: torch.Tensor,
    *,
    ue8m0: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return fp8 values of `x`'s shape, and float32 scales of that shape without its last dimension.

    Along the last dimension, in float32, `scale = max(amax, 1e-4) / 448` and `value = x / scale`. Both divisions
    are correctly rounded. NaN stays NaN and does not count towards `amax`. For inference: no gradient is recorded.

    Args:
        x: `[..., dim]` in float16, bfloat16 or float32.
        ue8m0: round each scale up to a power of two.
        dtype: `float8_e4m3fn`, or `float8_e4m3fnuz`, whose scale divides by 224 instead.
        out: where to put the two results. One that is None is not written, and comes back as None.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _quantize((x,), (ue8m0, dtype), backend, out)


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
    """`quantize` keys `[tokens, head_dim]` and `store` them with their scales, in one launch."""
    _quantize_store((cache, slots, keys), (ue8m0, dtype, skip_slot), backend)
