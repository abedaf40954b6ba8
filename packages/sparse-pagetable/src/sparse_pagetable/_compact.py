"""Moving each row's valid slots to its front."""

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
    """Move each row's valid slots to the front, keeping their order, and count them.

    One GPU thread block handles a whole row, so this suits rows about as wide as a top k.

    Args:
        slots: `[queries, k]`, int32 or int64, with k at most 2^30. Every slot that is not negative is valid.
        out: a pair to hold the results: `[queries, k]` in the dtype of `slots`, and `[queries]` in int32. If either is
            None, that result is not written, and is returned as None.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The valid slots followed by -1, `[queries, k]` in the dtype of `slots`.
        The number of valid slots in each row, `[queries]` in int32.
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
