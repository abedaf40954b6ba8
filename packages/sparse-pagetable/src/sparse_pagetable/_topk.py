"""The best positions of each row of scores, or their slots."""

from typing import Annotated

import torch

from ._checks import check_pages, check_per_query, check_row_limit
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_int, check_table_rows, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Free, Table
from ._runtime.plan import Result

MAX_TOP_K = 8192  # a program holds four times as many scores in registers, and its choices in shared memory

K = Annotated[int, Free()]


@operation()
def topk_op(scores: Table, k: K, starts: Batched | None, lengths: Batched | None) -> Result:
    check_tensor("scores", scores, ["queries", "positions"], dtypes=FLOAT_DTYPES)
    check_row_limit("scores", scores)
    check_int("k", k, 0, MAX_TOP_K)
    check_per_query("starts", starts, scores)
    check_per_query("lengths", lengths, scores)
    return Result("out", (scores.shape[0], k), torch.int32)


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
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
        starts: int32 or int64 `[queries]`, the column of each row's position 0. One that is negative or past the
            last column leaves the row empty.
        lengths: int32 or int64 `[queries]`, how many positions each query may see. The others may hold anything.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return topk_op(scores, k, starts, lengths, out, backend)


@operation()
def topk_slots_op(
    scores: Table,
    k: K,
    page_table: Table,
    page_size: int,
    page_stride: int | None,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    starts: Batched | None,
    lengths: Batched | None,
) -> Result:
    result: Result = topk_op.declaration.check(scores, k, starts, lengths)
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES, device=scores.device)
    check_pages(page_size, page_stride)
    check_table_rows("scores", scores.shape[0], page_table, cu_seqlens, rows)
    return result


def topk_slots(
    scores: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `lookup(page_table, topk(scores, k))` with no more launches than `topk`. The arguments are theirs."""
    return topk_slots_op(scores, k, page_table, page_size, page_stride, cu_seqlens, rows, starts, lengths, out, backend)
