"""How a kernel finds each query's row of a page table. Importing this needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl

from .device_functions import find_owner
from .launch import strides_of

# The parameters that change with the batch, for `do_not_specialize`.
TABLE_SIZES = ["queries", "num_requests", "table_rows", "table_width", "table_row_stride"]


def table_arguments(
    queries: int, page_table: torch.Tensor | None, cu_seqlens: torch.Tensor | None, rows: torch.Tensor | None
) -> dict[str, Any]:
    table_rows, table_width = (0, 0) if page_table is None else page_table.shape
    return {
        "queries": queries,
        "num_requests": 0 if cu_seqlens is None else len(cu_seqlens) - 1,
        "table_rows": table_rows,
        "table_width": table_width,
        "table_row_stride": strides_of(page_table, 2)[0],
        "table_column_stride": strides_of(page_table, 2)[1],
        "cu_seqlens_stride": strides_of(cu_seqlens, 1)[0],
        "rows_stride": strides_of(rows, 1)[0],
    }


@triton.jit
def find_row(query, queries, cu_seqlens_ptr, cu_seqlens_stride, num_requests, rows_ptr, rows_stride, table_rows):
    """Each int64 query's row, and whether it has one."""
    if cu_seqlens_ptr is not None:
        row, _, has_row = find_owner(cu_seqlens_ptr, cu_seqlens_stride, num_requests, query, queries)
    elif rows_ptr is not None:
        row = tl.load(rows_ptr + query * rows_stride, mask=query < queries, other=-1)
        has_row = (row >= 0) & (row < table_rows)
    else:
        row, has_row = query, query < queries
    return row.to(tl.int64), has_row
