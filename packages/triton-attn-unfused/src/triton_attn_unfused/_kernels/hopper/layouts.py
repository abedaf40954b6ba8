"""Layouts in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def rows_layout(elements, threads, warps):
    """So many threads share a row, and each takes so many neighbouring elements at a time."""
    return gl.BlockedLayout([1, elements], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.constexpr_function
def wgmma_layout(row_warps, column_warps, columns):
    return gl.NVMMADistributedLayout([3, 0], [row_warps, column_warps], [16, columns, 16])
