"""Positions to slots."""

import torch

from . import reference
from ._checks import check_lookup
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_lookup: Operation[torch.Tensor] = Operation(
    "lookup",
    "Tensor page_table, Tensor indices, Tensor? cu_seqlens, Tensor? rows, Tensor? lengths",
    "int page_size, int? page_stride",
    results=1,
    in_place="indices",
    check=check_lookup,
    plan="lookup.plan_lookup",
    reference=reference.lookup,
)


def lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Map each position p to the int32 slot `page_table[row, p // page_size] * page_stride + p % page_size`.

    The result is -1 for a position that is negative, past the table or past `lengths`, for a negative page, for
    a query that belongs to no row, and for a slot past int32. All index tensors are int32 or int64.

    Args:
        page_table: `[requests, pages]`; row r lists request r's pages in order.
        indices: `[queries, k]` positions.
        page_size: tokens in a page.
        page_stride: slots from one page to the next, at least `page_size`, which is the default.
        cu_seqlens: `[requests + 1]`; queries `cu_seqlens[r]:cu_seqlens[r + 1]` use row r.
        rows: `[queries]`, each query's row, instead of `cu_seqlens`. With neither, query i uses row i.
        lengths: `[queries]`, how many positions each query may see.
        out: where to put the result. It may be `indices` itself.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _lookup((page_table, indices, cu_seqlens, rows, lengths), (page_size, page_stride), backend, out)
