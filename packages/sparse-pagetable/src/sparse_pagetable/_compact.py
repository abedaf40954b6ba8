"""Valid slots to the front."""

import torch

from ._checks import check_row_limit
from ._lookup import workspace_lookup_op
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Table
from ._runtime.plan import Result


@operation()
def compact_op(slots: Table) -> tuple[Result, Result]:
    check_tensor("slots", slots, ["queries", "k"], dtypes=INDEX_DTYPES)
    check_row_limit("slots", slots)
    return Result("compacted", tuple(slots.shape), slots.dtype), Result("counts", (slots.shape[0],), torch.int32)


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
    return compact_op(slots, out, backend)


@operation()
def lookup_compact_op(
    page_table: Table,
    indices: Table,
    rows: Batched,
    page_size: int,
    page_stride: int | None,
    workspace_requests: Batched | None,
    workspace_starts: Batched | None,
) -> tuple[Result, Result]:
    """`compact` of `workspace_lookup_op`. As two launches, it would lose to vLLM's one at decode sizes."""
    slots = workspace_lookup_op.declaration.check(
        page_table, indices, rows, page_size, page_stride, workspace_requests, workspace_starts
    )
    check_row_limit("indices", indices)
    return Result("compacted", slots.shape, slots.dtype), Result("counts", slots.shape[:1], torch.int32)
