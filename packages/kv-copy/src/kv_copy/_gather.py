"""Reading rows from a cache."""

import torch

from . import reference
from ._checks import check_gather
from ._runtime.backend import Backend
from ._runtime.operation import Operation
from ._scales import as_scale

_gather: Operation[torch.Tensor] = Operation(
    "gather",
    "Tensor cache, Tensor slots, Tensor|float scale",
    "bool paged, ScalarType? dtype, ScalarType? cache_dtype",
    results=1,
    check=check_gather,
    plan="gather.plan_gather",
    reference=reference.gather,
)


def gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    scale: float | torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    cache_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `cache[slots]` as `[*slots.shape, *row]`, bit for bit, or times `scale`.

    For inference: no gradient is recorded.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`. A row has one or two dimensions.
        slots: int32 or int64, of any shape. A slot that is negative or past the end gives a row of zeros.
        paged: whether the cache's first two dimensions together count the slots.
        scale: for an fp8 cache, a float, or a tensor on its device with one value or one per head.
        dtype: of the result, which `scale` requires: float16, bfloat16 or float32.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _gather((cache, slots, as_scale("scale", scale)), (paged, dtype, cache_dtype), backend, out)
