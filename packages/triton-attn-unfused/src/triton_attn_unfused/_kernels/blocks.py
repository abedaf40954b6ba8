"""Triton functions that the attention kernels share.

The matrix kernels take the heads that share a key head together, so that keys and values are read once for all
of them: row r of a key head is query `r // GROUP` of head `r % GROUP` in its group.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import INTERPRETED, rounded_to


@triton.jit
def tile_start(tile, q_len, kv_heads, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The batch, key head and first row of a tile of rows."""
    row_tiles = ((q_len.to(tl.int64) * GROUP + ROWS - 1) // ROWS).to(tl.int32)
    batch, kv_head = tile // row_tiles // kv_heads, tile // row_tiles % kv_heads
    # Under a causal mask the later queries have the most work, which is best started early.
    return batch.to(tl.int64), kv_head.to(tl.int64), (row_tiles - 1 - tile % row_tiles).to(tl.int64) * ROWS


@triton.jit
def rows_from(first_row, kv_head, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each row's head and query."""
    row = first_row + tl.arange(0, ROWS)
    return kv_head * GROUP + row % GROUP, row // GROUP


@triton.jit
def load_vectors(start_ptr, exists, first, stride, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Elements `first:first + BLOCK` of the vectors at `start_ptr`, one to a row, with zeros where there is none."""
    column = first + tl.arange(0, BLOCK)[None, :]
    mask = exists[:, None]
    if DIM % BLOCK != 0 or DIM == 0:
        mask &= column < DIM
    return tl.load(start_ptr[:, None] + column.to(tl.int64) * stride, mask=mask, other=0.0)


@triton.jit
def store_vectors(start_ptr, vectors, exists, first, stride, DIM: tl.constexpr, BLOCK: tl.constexpr):
    column = first + tl.arange(0, BLOCK)[None, :]
    vectors = rounded_to(vectors, start_ptr.dtype.element_ty)
    tl.store(start_ptr[:, None] + column.to(tl.int64) * stride, vectors, mask=exists[:, None] & (column < DIM))


@triton.jit
def dot(left, right, total, PRECISION: tl.constexpr):
    """`total + left @ right`, multiplied in right's dtype and summed in float32."""
    if INTERPRETED:  # the interpreter multiplies bfloat16 as if its bits were integers
        right = right.to(tl.float32)
    return tl.dot(left.to(right.dtype), right, total, input_precision=PRECISION)


@triton.jit
def _piece(vectors, first, DIM: tl.constexpr, BLOCK: tl.constexpr):
    start_ptr, exists, stride, held = vectors
    if held is not None and DIM <= BLOCK:
        piece = held
    else:
        piece = load_vectors(start_ptr, exists, first, stride, DIM, BLOCK)
    return piece


@triton.jit
def dot_vectors(queries, keys, DIM: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr):
    """`q . k` for a tile, BLOCK elements at a time.

    Each side is its vectors' starts, which exist, their stride, and None or their first BLOCK elements. Those spare
    a loop from loading them again, if they are the whole vectors.
    """
    total = tl.zeros([queries[0].shape[0], keys[0].shape[0]], tl.float32)
    for first in range(0, DIM, BLOCK):
        total = dot(_piece(queries, first, DIM, BLOCK), tl.trans(_piece(keys, first, DIM, BLOCK)), total, PRECISION)
    return total


@triton.jit
def finite_or_zero(peak):
    """What to subtract from a row before `exp`: its peak, unless it has nothing to attend."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def reciprocal_or_one(total):
    """What to multiply a row by, so that one with nothing to attend stays zero."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)
