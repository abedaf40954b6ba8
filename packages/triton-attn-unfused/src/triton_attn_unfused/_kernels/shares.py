"""Scratch for a row whose keys are split into shares, each taken by a program of its own.

A share leaves `width` floats: its weighted sum of values, its peak logit and its total weight.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from .._runtime.launch import ceil_div
from .blocks import finite_or_zero, load_vectors
from .tiles import dim_block

PEAK, TOTAL = tl.constexpr(0), tl.constexpr(1)  # places after the sum of values
WIDTH_STEP = tl.constexpr(8)  # a width is whole 32-byte sectors
MERGE_ELEMENTS, MERGE_COLUMNS = 4096, 512


@triton.jit
def merged(
    row_ptr, splits, width, first_column, to_base_2, V_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A row's peak, and its total and some columns of its sum against that peak."""
    split = tl.arange(0, SPLITS)
    share_ptr, exists = row_ptr + split * width, split < splits
    sums = load_vectors(share_ptr, exists, first_column, 1, V_DIM, COLUMNS)
    peaks = tl.load(share_ptr + V_DIM + PEAK, mask=exists, other=float("-inf"))
    totals = tl.load(share_ptr + V_DIM + TOTAL, mask=exists, other=0)
    peak = finite_or_zero(tl.max(peaks))
    weights = tl.exp2((peaks - peak) * to_base_2)
    return peak, tl.sum(totals * weights), tl.sum(sums * weights[:, None], 0)


def share_width(v_dim: int, extra: int = 0) -> int:
    return ceil_div(v_dim + 2 + extra, WIDTH_STEP.value) * int(WIDTH_STEP.value)


def merge_tile(splits: int, v_dim: int, sizes: Sequence[int]) -> tuple[int, dict[str, Any]]:
    """The programs that merge one row, and their tile, whose height is one of `sizes`."""
    height = next(size for size in sizes if size >= splits)
    columns = dim_block(v_dim, min(MERGE_ELEMENTS // height, MERGE_COLUMNS))
    return max(ceil_div(v_dim, columns), 1), {"SPLITS": height, "COLUMNS": columns}
