"""Tiles of queries, keys and values, and their products.

The matrix kernels take the heads that share a key head together, so that keys and values are read once for all
of them: row r of a key head is query `r // GROUP` of head `r % GROUP` in its group.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import INTERPRETED, rounded_to


class Heads(NamedTuple):
    """A tensor `[batch, seq, heads, dim]`."""

    ptr: Any
    batch_stride: int
    seq_stride: int
    head_stride: int
    dim_stride: int


class QueryHeads(NamedTuple):
    """A tensor `[queries, heads, dim]`."""

    ptr: Any
    query_stride: int
    head_stride: int
    dim_stride: int


class Vectors(NamedTuple):
    """One side of `dot_vectors`."""

    ptr: Any  # to each vector
    exists: Any
    stride: Any
    loaded: Any  # None, or their first BLOCK elements. If that is all of them, a loop need not load them again


def heads_group(tensor: torch.Tensor | None) -> Heads | None:
    return None if tensor is None else Heads(tensor, *tensor.stride())


def query_heads(tensor: torch.Tensor) -> QueryHeads:
    return QueryHeads(tensor, *tensor.stride())


def group_size(heads: int, kv_heads: int) -> int:
    return heads // kv_heads if kv_heads else 0


@triton.jit
def vector_pointers(tensor, batch, position, head):
    return tensor.ptr + batch * tensor.batch_stride + position * tensor.seq_stride + head * tensor.head_stride


@triton.jit
def head_pointer(tensor, batch, head):
    return tensor.ptr + batch * tensor.batch_stride + head * tensor.head_stride


@triton.jit
def query_pointers(tensor, rows):
    """Into `QueryHeads`, for each row's `query` and `head`."""
    return tensor.ptr + rows.query * tensor.query_stride + rows.head * tensor.head_stride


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
def vectors_at(start_ptr, exists, stride, DIM: tl.constexpr, BLOCK: tl.constexpr):
    return Vectors(start_ptr, exists, stride, load_vectors(start_ptr, exists, 0, stride, DIM, BLOCK))


@triton.jit
def chunk_of(vectors, first, DIM: tl.constexpr, BLOCK: tl.constexpr):
    if vectors.loaded is not None and DIM <= BLOCK:
        chunk = vectors.loaded
    else:
        chunk = load_vectors(vectors.ptr, vectors.exists, first, vectors.stride, DIM, BLOCK)
    return chunk


@triton.jit
def dot_vectors(queries, keys, DIM: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr):
    """`q . k` for a tile, BLOCK elements at a time."""
    total = tl.zeros([queries.ptr.shape[0], keys.ptr.shape[0]], tl.float32)
    for first in range(0, DIM, BLOCK):
        total = dot(chunk_of(queries, first, DIM, BLOCK), tl.trans(chunk_of(keys, first, DIM, BLOCK)), total, PRECISION)
    return total


@triton.jit
def sum_of_products(products, axis: tl.constexpr = None):
    """A sum of which every thread gets the same bits.

    In a plain sum, a thread with one product may add it unrounded to its neighbour's rounded one, and the neighbour
    does the reverse. Their results differ, and race if they pass through shared memory. Adding zero rounds each first,
    unless the compiler knows that no product is negative and drops the addition.
    """
    return tl.sum(products + 0.0, axis)


@triton.jit
def row_products(left, right, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """The product of each vector with the one in the same row."""
    total = tl.zeros(left.ptr.shape, tl.float32)
    for first in range(0, DIM, BLOCK):
        products = chunk_of(left, first, DIM, BLOCK).to(tl.float32) * chunk_of(right, first, DIM, BLOCK)
        total += sum_of_products(products, 1)
    return total


@triton.jit
def at_least_one(end):
    """The end of a loop from zero that visibly runs. Otherwise ptxas may wait for each of its wgmmas in turn."""
    end = tl.maximum(end, 1)
    tl.assume(end > 0)
    return end


@triton.jit
def has_nan(tile):
    return tl.max((tile != tile).to(tl.int32)) > 0
