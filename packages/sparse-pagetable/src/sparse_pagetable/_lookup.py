"""Mapping token positions to cache slots."""

import torch

from ._checks import check_pages, check_per_query
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_page_table, check_table_rows, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Table
from ._runtime.plan import Result


@operation(in_place="indices")
def lookup_op(
    page_table: Table,
    indices: Table,
    page_size: int,
    page_stride: int | None,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    lengths: Batched | None,
) -> Result:
    check_page_table(page_table)
    check_tensor("indices", indices, ["queries", "k"], dtypes=INDEX_DTYPES, device=page_table.device)
    check_pages(page_size, page_stride)
    check_per_query("lengths", lengths, indices)
    check_table_rows("indices", indices.shape[0], page_table, cu_seqlens, rows)
    return Result("out", tuple(indices.shape), torch.int32)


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
    """Map token positions to cache slots through a page table.

    Position p becomes the slot `page_table[row, p // page_size] * page_stride + p % page_size`, where `row` is the
    query's row of the table. If neither `cu_seqlens` nor `rows` is given, query i uses row i. The slot is -1 if:

    - the position is negative, past the end of the table's row, or not less than the query's length
    - the table lists a negative page for it
    - the query has no row in the table
    - the slot does not fit in int32

    Args:
        page_table: `[requests, pages]`, int32 or int64. Row r lists request r's pages in order.
        indices: `[queries, k]`, int32 or int64. The positions to map.
        page_size: the number of tokens in a page. It need not be a power of two, but must fit in int32.
        page_stride: the number of slots from the start of one page to the start of the next. It must fit in int32 and
            be at least `page_size`, which is the default.
        cu_seqlens: `[requests + 1]`, int32 or int64. The queries `cu_seqlens[r]:cu_seqlens[r + 1]` use row r.
        rows: `[queries]`, int32 or int64. Each query's row. Give either this or `cu_seqlens`.
        lengths: `[queries]`, int32 or int64. How many positions each query may see.
        out: `[queries, k]`, int32, to hold the result. It may be `indices` itself.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The slots, `[queries, k]` in int32.
    """
    return lookup_op(page_table, indices, page_size, page_stride, cu_seqlens, rows, lengths, out, backend)


@operation(in_place="indices")
def workspace_lookup_op(
    page_table: Table,
    indices: Table,
    rows: Batched,
    page_size: int,
    page_stride: int | None,
    workspace_requests: Batched | None,
    workspace_starts: Batched | None,
) -> Result:
    """`lookup` for vLLM's drop-in, where some requests' keys lie side by side in a workspace.

    A query whose `workspace_requests` entry r is not negative maps position p to `workspace_starts[r] + p`. It reads
    no page, but p must still lie within the table's width.
    """
    result: Result = lookup_op.declaration.check(page_table, indices, page_size, page_stride, None, rows, None)
    if workspace_requests is not None or workspace_starts is not None:
        device = indices.device
        check_tensor("workspace_requests", workspace_requests, [indices.shape[0]], dtypes=INDEX_DTYPES, device=device)
        check_tensor("workspace_starts", workspace_starts, ["requests"], dtypes=INDEX_DTYPES, device=device)
    return result
