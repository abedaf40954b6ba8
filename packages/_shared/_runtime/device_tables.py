"""How a kernel finds each query's row of a page table. Importing this needs Triton."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .device_functions import Indices, indices_group, load_entry
from .device_requests import find_owner
from .plan import Unspecialized


class PageTable(NamedTuple):
    """The table, and how queries find their rows: by `cu_seqlens`, by `rows`, or in order if both are None."""

    ptr: Unspecialized
    height: Unspecialized
    width: Unspecialized
    row_stride: Unspecialized
    column_stride: int
    num_requests: Unspecialized
    cu_seqlens: Indices | None
    rows: Indices | None


def table_group(table: torch.Tensor, cu_seqlens: torch.Tensor | None, rows: torch.Tensor | None = None) -> PageTable:
    return PageTable(
        ptr=table,
        height=table.shape[0],
        width=table.shape[-1],
        row_stride=table.stride(0),
        column_stride=table.stride(-1),
        num_requests=0 if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        cu_seqlens=indices_group(cu_seqlens),
        rows=indices_group(rows),
    )


@triton.jit
def find_row(table, query, queries):
    """Each int64 query's row, and whether it has one."""
    if table.cu_seqlens is not None:
        row, _, has_row = find_owner(table.cu_seqlens, table.num_requests, query, queries)
    elif table.rows is not None:
        row = load_entry(table.rows, query, mask=query < queries, other=-1)
        has_row = (row >= 0) & (row < table.height)
    else:
        row, has_row = query, query < queries
    return row.to(tl.int64), has_row
