"""Addressing and storing tiles of a `[batch, heads, q_len, k_len]` tensor.

Tensor cores leave each thread two neighbouring columns out of every eight, and Triton would pass a tile through
shared memory to store it 16 bytes at a time. Instead the keys are multiplied in an order that leaves each thread RUN
neighbouring keys. The reshapes here then only rename registers. A RUN of 2 is the natural order.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to


@triton.jit
def matrix_rows(batch, head, query, batch_stride, head_stride, query_stride, ALIGN: tl.constexpr):
    """The offset of each row."""
    offset = batch * aligned(batch_stride, ALIGN) + head * aligned(head_stride, ALIGN)
    return offset + query * aligned(query_stride, ALIGN)


@triton.jit
def key_order(KEYS: tl.constexpr, RUN: tl.constexpr):
    """Which key of a tile each column of the product is to hold."""
    column = tl.arange(0, KEYS)
    if RUN > 2:
        column = column // (4 * RUN) * (4 * RUN) + column % 8 // 2 * RUN + column % (4 * RUN) // 8 * 2 + column % 2
    return column


@triton.jit
def key_tile(start_ptr, stride, first, k_len, KEYS: tl.constexpr, RUN: tl.constexpr, WHOLE_TILES: tl.constexpr):
    """A pointer to each key or value of a tile in `key_order`, and which exist."""
    column = key_order(KEYS, RUN)
    exists = tl.full([KEYS], 1, tl.int1) if WHOLE_TILES else column < k_len - first
    return start_ptr + tl.cast(first, tl.int64) * stride + column.to(tl.int64) * stride, exists


@triton.jit
def in_key_order(tile, RUN: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    KEYS: tl.constexpr = tile.shape[1]
    if RUN > 2:
        tile = tile.reshape(ROWS, KEYS // (4 * RUN), 4, RUN // 2, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)
    return tile


@triton.jit
def _for_each_strip(per_row, STRIPS: tl.constexpr):
    ROWS: tl.constexpr = per_row.shape[0]
    per_row = per_row.reshape(ROWS // 16, 2, 8).permute(1, 0, 2).reshape(1, ROWS)
    return tl.broadcast_to(per_row, STRIPS, ROWS).reshape(STRIPS * ROWS)


@triton.jit
def store_tile(matrix_ptr, rows, row_exists, first, k_len, tile, RUN: tl.constexpr, ALIGN: tl.constexpr):
    """Store a float32 tile of the keys from `first`, given in `key_order`, in contiguous rows at these offsets."""
    ROWS: tl.constexpr = tile.shape[0]
    KEYS: tl.constexpr = tile.shape[1]
    tile = rounded_to(tile, matrix_ptr.dtype.element_ty)
    if RUN > 2:
        # As strips four threads wide, one below the other, with rows in the order that Triton deals them to warps.
        STRIPS: tl.constexpr = KEYS // (4 * RUN)
        tile = tile.reshape(ROWS // 16, 2, 8, STRIPS, RUN // 2, 4, 2).permute(3, 1, 0, 2, 5, 4, 6)
        tile = tile.reshape(STRIPS * ROWS, 4 * RUN)
        rows = _for_each_strip(rows // ALIGN, STRIPS) * ALIGN  # a reshape forgets what its values are multiples of
        row_exists = _for_each_strip(row_exists, STRIPS)
        key = first + (tl.arange(0, STRIPS * ROWS) // ROWS * (4 * RUN))[:, None] + tl.arange(0, 4 * RUN)[None, :]
        rows, row_exists = rows[:, None], row_exists[:, None]
    elif ALIGN == 1:
        # A warp's width at a time, so that each thread keeps the addresses of few rows.
        key = first + tl.arange(0, KEYS // 32)[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
        tile, rows, row_exists = tile.reshape(ROWS, KEYS // 32, 32), rows[:, None, None], row_exists[:, None, None]
    else:
        key, rows, row_exists = first + tl.arange(0, KEYS)[None, :], rows[:, None], row_exists[:, None]
    tl.store(matrix_ptr + rows + key, tile, mask=row_exists & (key < k_len))
