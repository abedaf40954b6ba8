"""Split-K: a row's keys are cut into splits, each taken by a program of its own, and a later launch merges them.

A split leaves `width` floats of scratch: its weighted sum of values, its largest logit and the sum of its weights.
"""

import triton
import triton.language as tl

from .._runtime.sizes import ceil_div
from .online_softmax import finite_or_zero
from .vectors import load_vectors, sum_of_products

ROW_MAX, ROW_SUM = tl.constexpr(0), tl.constexpr(1)  # places after the sum of values
WIDTH_STEP = tl.constexpr(8)  # a width is whole 32-byte sectors


def partial_width(v_dim: int, extra: int = 0) -> int:
    return ceil_div(v_dim + 2 + extra, WIDTH_STEP.value) * int(WIDTH_STEP.value)


@triton.jit
def merged(row_ptr, splits, width, first_column, to_base_2, V_DIM: tl.constexpr, TILE: tl.constexpr):
    """A row's maximum, and against it the sum of its weights and some columns of its weighted sum of values."""
    split = tl.arange(0, TILE.splits)
    partial_ptr, exists = row_ptr + split * width, split < splits
    partial_acc = load_vectors(partial_ptr, exists, first_column, 1, V_DIM, TILE.columns)
    maxima = tl.load(partial_ptr + V_DIM + ROW_MAX, mask=exists, other=float("-inf"))
    row_sums = tl.load(partial_ptr + V_DIM + ROW_SUM, mask=exists, other=0)
    row_max = finite_or_zero(tl.max(maxima))
    weights = tl.exp2((maxima - row_max) * to_base_2)
    return row_max, sum_of_products(row_sums * weights), sum_of_products(partial_acc * weights[:, None], 0)
