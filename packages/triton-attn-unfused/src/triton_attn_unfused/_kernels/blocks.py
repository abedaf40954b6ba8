"""Triton functions that the attention kernels share.

The matrix kernels take the heads that share a key head together, so that keys and values are read once for all
of them: row r of a key head is query `r // GROUP` of head `r % GROUP` in its group.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import INTERPRETED, aligned, rounded_to


@triton.jit
def tile_rows(tile, q_len, kv_heads, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The batch and key head of a tile of rows, and each row's head and query. Later queries come first."""
    row_tiles = ((q_len.to(tl.int64) * GROUP + ROWS - 1) // ROWS).to(tl.int32)
    batch, kv_head = tile // row_tiles // kv_heads, tile // row_tiles % kv_heads
    # Under a causal mask the later queries have the most work, which is best started early.
    row = (row_tiles - 1 - tile % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return batch.to(tl.int64), kv_head.to(tl.int64), kv_head.to(tl.int64) * GROUP + row % GROUP, row // GROUP


@triton.jit
def matrix_rows(batch, head, query, batch_stride, head_stride, query_stride, ALIGN: tl.constexpr):
    """The offset of each row of a `[batch, heads, q_len, k_len]` tensor."""
    offset = batch * aligned(batch_stride, ALIGN) + head * aligned(head_stride, ALIGN)
    return offset + query * aligned(query_stride, ALIGN)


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
def dot_queries_with_keys(
    query_ptr, query_exists, query_stride, key_ptr, key_exists, key_stride,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`q . k` for a tile, BLOCK elements at a time."""
    total = tl.zeros([query_ptr.shape[0], key_ptr.shape[0]], tl.float32)
    for first in range(0, DIM, BLOCK):
        queries = load_vectors(query_ptr, query_exists, first, query_stride, DIM, BLOCK)
        keys = load_vectors(key_ptr, key_exists, first, key_stride, DIM, BLOCK)
        total = dot(queries, tl.trans(keys), total, PRECISION)
    return total


@triton.jit
def mask_logits(logits, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride, CAUSAL: tl.constexpr):
    """Apply the mask, and give -inf to keys a row may not see. `position` is the key level with each row's query."""
    visible = (key < k_len)[None, :]
    if mask_ptr is not None:
        offset = mask_rows[:, None] + key.to(tl.int64)[None, :] * mask_key_stride
        mask = tl.load(mask_ptr + offset, mask=row_exists[:, None] & visible, other=0)
        if mask.dtype.is_floating():
            logits += mask.to(tl.float32)
        else:
            visible &= mask != 0
    if CAUSAL:
        visible &= key[None, :] <= position[:, None]
    return tl.where(visible, logits, float("-inf"))


@triton.jit
def finite_or_zero(peak):
    """What to subtract from a row before `exp`: its peak, unless it has nothing to attend."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def reciprocal_or_one(total):
    """What to multiply a row by, so that one with nothing to attend stays zero."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)
