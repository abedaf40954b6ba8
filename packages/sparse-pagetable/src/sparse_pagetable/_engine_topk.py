"""The top k as vLLM and SGLang define it, in one operation that serves all their names for it."""

from typing import Annotated

import torch

from ._checks import check_pages, check_per_query
from ._runtime.backend import Backend
from ._runtime.checks import (
    INDEX_DTYPES,
    INT32_MAX,
    check_bool,
    check_int,
    check_page_table,
    check_table_rows,
    check_tensor,
    check_writable,
    traced_int,
)
from ._runtime.operation import operation
from ._runtime.parameters import WRITTEN, Batched, Table
from ._runtime.plan import Result
from ._runtime.sizes import ceil_div
from ._topk import K, topk_op


@operation()
def engine_topk_op(
    scores: Table,
    k: K,
    starts: Batched | None,
    lengths: Batched,
    lengths_are_ends: bool,
    next_n: int,
    offsets: Batched | None,
    page_table: Table | None,
    page_size: int,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    positions: Annotated[Table, WRITTEN] | None,
) -> Result:
    """`topk`, or with a table `topk_slots`, but NaN ranks highest and -inf can be chosen.

    So a row always gives `min(length, k)` positions, which engines rely on. The other differences would each cost a
    drop-in a launch.

    Args:
        lengths_are_ends: whether `lengths` count from column 0, and not from `starts`.
        next_n: how many queries share an entry of `lengths`. It is the last one's, and each before it sees one less.
        offsets: without a table, what to add to each query's positions.
        positions: with a table, where to put the positions as well.
    """
    result: Result = topk_op.declaration.check(scores, k, starts, None)
    queries, device = scores.shape[0], scores.device
    check_bool("lengths_are_ends", lengths_are_ends)
    check_int("next_n", next_n, 1, INT32_MAX)
    check_tensor("lengths", lengths, [ceil_div(queries, next_n)], dtypes=INDEX_DTYPES, device=device)
    check_per_query("offsets", offsets, scores)
    check_pages(page_size, None)
    if page_table is not None:
        check_page_table(page_table, device)
        if cu_seqlens is not None or rows is not None:
            check_table_rows("scores", queries, page_table, cu_seqlens, rows)
        elif page_table.shape[0] < queries:  # worded so that a drop-in can rename it
            raise ValueError(f"page_table must have a row for each of {queries} queries, got {page_table.shape[0]}")
    if positions is not None:
        if page_table is None:
            raise ValueError("positions must be None without a page table, got a tensor")
        check_tensor("positions", positions, result.shape, dtypes=[torch.int32], device=device)
        check_writable("positions", positions)
    return result


def cu_seqlens_unless_decode(
    cu_seqlens: torch.Tensor | None, starts: torch.Tensor | None, queries: int
) -> torch.Tensor | None:
    """SGLang takes a call with no starts and as many requests as queries for decode, where query i uses row i."""
    is_decode = cu_seqlens is not None and starts is None and cu_seqlens.shape[0] == queries + 1
    return None if is_decode else cu_seqlens


def engine_topk(
    scores: torch.Tensor,
    k: int,
    lengths: torch.Tensor,
    *,
    starts: torch.Tensor | None = None,
    lengths_are_ends: bool = False,
    next_n: int = 1,
    offsets: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int = 1,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    # Inductor cannot compile an operator that returns a tensor and may also write to `positions`.
    if out is None and torch.compiler.is_dynamo_compiling():
        out = topk_op.declaration.check(scores, traced_int(k), None, None).allocate(scores.device)
    return engine_topk_op(
        scores, k, starts, lengths, lengths_are_ends, next_n, offsets, page_table, page_size, cu_seqlens, rows,
        positions, out, backend,
    )  # fmt: skip
