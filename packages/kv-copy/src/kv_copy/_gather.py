"""Reading rows from a cache."""

import torch

from . import reference
from ._checks import check_gather
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_gather: Operation[torch.Tensor] = Operation(
    "gather",
    "Tensor cache, Tensor slots",
    "bool paged",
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
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `cache[slots]` as `[*slots.shape, *row]`, bit for bit. For inference: no gradient is recorded.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`. A row has one or two dimensions.
        slots: int32 or int64, of any shape. A slot that is negative or past the end gives a row of zeros.
        paged: whether the cache's first two dimensions together count the slots.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _gather((cache, slots), (paged,), backend, out)
