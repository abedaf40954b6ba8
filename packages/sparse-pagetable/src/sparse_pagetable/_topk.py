"""The best positions of each row of scores, or their slots."""

import torch

from . import reference
from ._checks import check_topk, check_topk_slots
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_topk: Operation[torch.Tensor] = Operation(
    "topk",
    "Tensor scores, Tensor? lengths",
    "SymInt k",
    results=1,
    check=check_topk,
    plan="topk.plan_topk",
    reference=reference.topk,
)
_topk_slots: Operation[torch.Tensor] = Operation(
    "topk_slots",
    "Tensor scores, Tensor? lengths, Tensor page_table, Tensor? cu_seqlens, Tensor? rows",
    "SymInt k, int page_size, int? page_stride",
    results=1,
    check=check_topk_slots,
    plan="topk.plan_topk",
    reference=reference.topk_slots,
)


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return int32 `[queries, k]`: the positions of each row's k largest scores, in order of position, then -1.

    The choice is exact and repeatable. Ties go to the lower position, and -0.0 equals 0.0. NaN and -inf are never
    chosen.

    Args:
        scores: `[queries, positions]` in float32, float16 or bfloat16.
        k: at most 8,192. It may exceed the row.
        lengths: int32 or int64 `[queries]`, how many positions each query may see. The others may hold anything.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _topk((scores, lengths), (k,), backend, out)


def topk_slots(
    scores: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `lookup(page_table, topk(scores, k))` with no more launches than `topk`. The arguments are theirs."""
    return _topk_slots((scores, lengths, page_table, cu_seqlens, rows), (k, page_size, page_stride), backend, out)
