"""Merge the splits of a query's slots.

A split's scratch ends with its largest logit or, if probabilities are wanted, its running maximum after each tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from ..._runtime.plan import Unspecialized
from ..online_softmax import base_2_normalizer_of, load_sinks, store_lse
from ..partials import WIDTH_STEP, merged
from .tiles import MERGE_PROBS

LARGEST = TILE_MAXIMA = tl.constexpr(2)  # their place after the sum of values
_PROBS_TILE = tl.constexpr(MERGE_PROBS)


class Partials(NamedTuple):
    ptr: Any
    heads: Unspecialized
    splits: Unspecialized
    width: Unspecialized
    V_DIM: int


@triton.jit
def _own_row(partials, TILE: tl.constexpr):
    """This program's row and its scratch."""
    row = (tl.program_id(0) // TILE.per_row).to(tl.int64)
    return row, partials.ptr + row * partials.splits * aligned(partials.width, WIDTH_STEP)


@triton.jit
def _merge_output(partials, sinks, sink, out, row, row_ptr, TILE: tl.constexpr):
    """Store this program's columns of its row. Return the row's maximum and its sum of weights."""
    first_column, width = tl.program_id(0) % TILE.per_row * TILE.columns, aligned(partials.width, WIDTH_STEP)
    row_max, row_sum, acc = merged(row_ptr, partials.splits, width, first_column, 1.0, partials.V_DIM, TILE)
    result = acc * base_2_normalizer_of(row_max, row_sum, sinks, sink)
    column = first_column + tl.arange(0, TILE.columns)
    out_ptr = out.ptr + row // partials.heads * out.query_stride + row % partials.heads * out.head_stride
    out_ptr += column.to(tl.int64) * out.dim_stride
    tl.store(out_ptr, rounded_to(result, out.ptr.dtype.element_ty), mask=column < partials.V_DIM)
    return row_max, row_sum


@triton.jit
def sparse_merge_kernel(partials, sinks, out, lse_outputs, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    row, row_ptr = _own_row(partials, TILE)
    sink, largest = load_sinks(sinks, row % partials.heads, True), 0.0
    if lse_outputs.max_logits_ptr is not None:
        split = tl.arange(0, TILE.splits)
        largest_ptr = row_ptr + split * partials.width + partials.V_DIM + LARGEST
        largest = tl.max(tl.load(largest_ptr, mask=split < partials.splits, other=float("-inf")))
    row_max, row_sum = _merge_output(partials, sinks, sink, out, row, row_ptr, TILE)
    store_lse(lse_outputs, row, tl.program_id(0) % TILE.per_row == 0, row_max, row_sum, largest, sinks, sink)


@triton.jit(do_not_specialize=["k", "main_k", "split_keys"])
def sparse_merge_probs_kernel(
    partials, sinks, out, probs_ptr, k, main_k, split_keys, KEYS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    row, row_ptr = _own_row(partials, TILE)
    sink, width = load_sinks(sinks, row % partials.heads, True), aligned(partials.width, WIDTH_STEP)
    row_max, row_sum = _merge_output(partials, sinks, sink, out, row, row_ptr, TILE)
    normalizer = base_2_normalizer_of(row_max, row_sum, sinks, sink)
    for first in runtime_range(tl.program_id(0) % TILE.per_row * _PROBS_TILE, k, TILE.per_row * _PROBS_TILE):
        key = first + tl.arange(0, _PROBS_TILE)
        place = tl.where(key < main_k, key, key - main_k + tl.cdiv(main_k, KEYS) * KEYS)
        maxima_ptr = row_ptr + place // split_keys * width + partials.V_DIM + TILE_MAXIMA
        tile_max = tl.load(maxima_ptr + place % split_keys // KEYS, mask=key < k)
        probs = tl.load(probs_ptr + row * k + key, mask=key < k).to(tl.float32)
        probs *= tl.exp2(tile_max - row_max) * normalizer
        tl.store(probs_ptr + row * k + key, rounded_to(probs, probs_ptr.dtype.element_ty), mask=key < k)
