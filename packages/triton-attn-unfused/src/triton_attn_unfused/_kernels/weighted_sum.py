"""`out[batch, query, head] = sum over keys of probs[batch, head, query, key] * v[batch, key, head // GROUP]`."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import MIN_DOT, Launch, ceil_div
from .blocks import dot, load_vectors, matrix_rows, store_vectors, tile_rows
from .tiles import (
    Tile,
    dim_block,
    first_that_fits,
    follow_matmul_precision,
    group_size,
    matrix_arguments,
    matrix_strides,
)

TILES = (Tile(128, 64, 4, 3), Tile(64, 32, 4, 2))
FEW_ROWS_TILES = (Tile(MIN_DOT, 128, 4, 3), Tile(MIN_DOT, 64, 4, 2))
FLOAT32_TILES = (Tile(32, 32, 4, 2),)
MAX_V_BLOCK = 128


@triton.jit
def _dot_in_two_halves(probs, values, total):
    """float32 weights times 16-bit values on tensor cores. TF32 holds the values exactly, and 11 bits of a weight."""
    high = (probs.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    low = tl.where(high == probs, 0.0, probs - high)  # not infinity minus infinity
    return dot(high, values, dot(low, values, total, "tf32"), "tf32")


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", *matrix_strides("probs")])
def weighted_sum_kernel(
    probs_ptr, v_ptr, out_ptr, q_len, k_len, kv_heads,
    probs_batch_stride, probs_head_stride, probs_query_stride, probs_key_stride, v_strides, out_strides,
    GROUP: tl.constexpr, V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    V_TILES: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK
    k_len = aligned(k_len, ALIGN)
    batch, kv_head, head, query = tile_rows(tl.program_id(0) // V_TILES, q_len, kv_heads, GROUP, ROWS)
    first_column, row_exists = tl.program_id(0) % V_TILES * V_BLOCK, query < q_len
    probs_ptr += matrix_rows(batch, head, query, probs_batch_stride, probs_head_stride, probs_query_stride, ALIGN)
    v_ptr += batch * v_strides[0] + kv_head * v_strides[2]

    total = tl.zeros([ROWS, V_BLOCK], tl.float32)
    for first in runtime_range(0, k_len, KEYS):
        key = first + tl.arange(0, KEYS)
        pointers = probs_ptr[:, None] + key.to(tl.int64)[None, :] * probs_key_stride
        probs = tl.load(pointers, mask=row_exists[:, None] & (key < k_len)[None, :], other=0.0)
        value_ptr = v_ptr + key.to(tl.int64) * v_strides[1]
        values = load_vectors(value_ptr, key < k_len, first_column, v_strides[3], V_DIM, V_BLOCK)
        if probs.dtype == values.dtype:
            total = dot(probs, values, total, PRECISION)
        elif probs.dtype == tl.float32:
            total = _dot_in_two_halves(probs, values.to(tl.float32), total)
        else:
            total = dot(probs, values.to(tl.float32), total, PRECISION)
    out_ptr += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
    store_vectors(out_ptr, total, row_exists, first_column, out_strides[3], V_DIM, V_BLOCK)


def plan_weighted_sum(probs: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> Callable[..., None]:
    (batch, heads, q_len, k_len), (_, _, kv_heads, v_dim) = probs.shape, v.shape
    group, v_block = group_size(heads, kv_heads), dim_block(v_dim, MAX_V_BLOCK)
    tiles = FLOAT32_TILES if v.dtype == torch.float32 else FEW_ROWS_TILES if q_len * group <= MIN_DOT else TILES
    size = v.element_size() if probs.dtype == v.dtype else 4
    tile = first_that_fits(tiles, lambda t: (t.num_stages + 1) * t.keys * (t.rows + v_block) * size, v.device)
    return follow_matmul_precision(
        v.dtype,
        lambda precision: Launch(
            weighted_sum_kernel,
            batch * kv_heads * ceil_div(q_len * group, tile.rows) * ceil_div(v_dim, v_block),
            q_len=q_len,
            k_len=k_len,
            kv_heads=kv_heads,
            v_strides=v.stride(),
            out_strides=out.stride(),
            GROUP=group,
            V_DIM=v_dim,
            V_BLOCK=v_block,
            PRECISION=precision,
            **matrix_arguments(probs.shape, probs=probs),
            **tile.arguments(),
        ),
    )
