"""Valid slots to the front."""

import torch

from . import reference
from ._checks import check_compact
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_compact: Operation[tuple[torch.Tensor, torch.Tensor]] = Operation(
    "compact",
    "Tensor slots",
    "",
    results=2,
    check=check_compact,
    plan="compact.plan_compact",
    reference=reference.compact,
)


def compact(
    slots: torch.Tensor,
    *,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's valid slots in order, followed by -1, and int32 `[queries]` counts of them.

    Args:
        slots: int32 or int64 `[queries, k]`. A negative slot is padding. The result has this shape and dtype.
        out: where to put the two results. One that is None is not written, and comes back as None.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _compact((slots,), (), backend, out)
