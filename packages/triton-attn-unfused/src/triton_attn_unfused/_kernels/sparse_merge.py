"""Join the shares into which a query's slots were split.

If probabilities are wanted, a share's scratch ends with the peak that each tile's were written against.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .blocks import reciprocal_or_one
from .shares import WIDTH_STEP, merged

TILE_PEAKS = tl.constexpr(2)  # their place after the sum of values
_PROBS_TILE = tl.constexpr(1024)


@triton.jit
def log_sum_exp(peak, total):
    """The natural one, from a peak in base 2."""
    return (peak + tl.log2(total)) * 0.6931471805599453


@triton.jit(do_not_specialize=["k", "heads", "splits", "share", "width"])
def sparse_merge_kernel(
    out_ptr, second_ptr, scratch_ptr, k, heads, splits, share, width, out_strides, V_DIM: tl.constexpr,
    PROBS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    TILES: tl.constexpr = (V_DIM + COLUMNS - 1) // COLUMNS if V_DIM else 1
    row, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    width = aligned(width, WIDTH_STEP)
    scratch_ptr += row * splits * width
    shift, total, sums = merged(scratch_ptr, splits, width, tile * COLUMNS, 1.0, V_DIM, SPLITS, COLUMNS)
    result = sums * reciprocal_or_one(total)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    out_ptr += row // heads * out_strides[0] + row % heads * out_strides[1] + column.to(tl.int64) * out_strides[2]
    tl.store(out_ptr, rounded_to(result, out_ptr.dtype.element_ty), mask=column < V_DIM)
    if PROBS:
        for first in runtime_range(tile * _PROBS_TILE, k, TILES * _PROBS_TILE):
            key = first + tl.arange(0, _PROBS_TILE)
            peak = tl.load(scratch_ptr + key // share * width + V_DIM + TILE_PEAKS + key % share // KEYS, mask=key < k)
            probs = tl.load(second_ptr + row * k + key, mask=key < k).to(tl.float32)
            probs *= tl.exp2(peak - shift) * reciprocal_or_one(total)
            tl.store(second_ptr + row * k + key, rounded_to(probs, second_ptr.dtype.element_ty), mask=key < k)
    else:
        tl.store(second_ptr + row, log_sum_exp(shift, total), mask=tile == 0)
