"""`out[batch, query, head] = sum over keys of probs[batch, head, query, key] * v[batch, key, head // GROUP]`."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import MIN_DOT, Launch, ceil_div
from .._runtime.memory import Launcher
from .blocks import dot, load_vectors, rows_from, store_vectors, tile_start
from .tiles import (
    Tile,
    dim_block,
    exact_precision,
    first_that_fits,
    follow_matmul_precision,
    group_size,
    matrix_arguments,
    matrix_strides,
)

TILES = (Tile(128, 64, 4, 3), Tile(64, 32, 4, 2))
MIXED_TILES = (Tile(64, 64, 4, 3), Tile(64, 32, 4, 2))
FEW_ROWS_TILES = (Tile(MIN_DOT, 128, 4, 3), Tile(MIN_DOT, 64, 4, 2))
FLOAT32_TILES = (Tile(32, 32, 4, 2),)
MAX_V_BLOCK = 128


@triton.jit
def _dot_in_parts(probs, values, total):
    """float32 weights times 16-bit values on tensor cores, as a sum of weights in the values' dtype."""
    PARTS: tl.constexpr = 3 if values.dtype == tl.bfloat16 else 2
    # A power of two for each row brings its largest weight to the top of float16's range.
    exponent = tl.max(probs.to(tl.int32, bitcast=True) & 0x7F800000, 1) >> 23
    exponent = tl.minimum(tl.maximum(exponent - 14, 1), 253)[:, None]
    probs *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    product = tl.zeros(total.shape, tl.float32)
    for _ in tl.static_range(PARTS):
        part = rounded_to(probs, values.dtype)
        product = dot(part, values, product, "tf32")
        probs -= part.to(tl.float32)
    return total + product * (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", *matrix_strides("probs")])
def weighted_sum_kernel(
    probs_ptr, v_ptr, out_ptr, q_len, k_len, kv_heads,
    probs_batch_stride, probs_head_stride, probs_query_stride, probs_key_stride, v_strides, out_strides,
    GROUP: tl.constexpr, V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    V_TILES: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK
    if TRANSPOSED:  # the strides are those of `probs.mT`
        q_len, query_step, key_step = aligned(q_len, ALIGN), probs_key_stride, aligned(probs_query_stride, ALIGN)
    else:
        k_len, query_step, key_step = aligned(k_len, ALIGN), aligned(probs_query_stride, ALIGN), probs_key_stride
    batch, kv_head, first_row = tile_start(tl.program_id(0) // V_TILES, q_len, kv_heads, GROUP, ROWS)
    head, query = rows_from(first_row, kv_head, GROUP, ROWS)
    first_column, row_exists = tl.program_id(0) % V_TILES * V_BLOCK, query < q_len
    probs_ptr += batch * aligned(probs_batch_stride, ALIGN) + head * aligned(probs_head_stride, ALIGN)
    probs_ptr += query * query_step
    v_ptr += batch * v_strides[0] + kv_head * v_strides[2]

    total = tl.zeros([ROWS, V_BLOCK], tl.float32)
    for first in runtime_range(0, k_len, KEYS):
        key = first + tl.arange(0, KEYS)
        pointers = probs_ptr[:, None] + key.to(tl.int64)[None, :] * key_step
        probs = tl.load(pointers, mask=row_exists[:, None] & (key < k_len)[None, :], other=0.0)
        value_ptr = v_ptr + key.to(tl.int64) * v_strides[1]
        values = load_vectors(value_ptr, key < k_len, first_column, v_strides[3], V_DIM, V_BLOCK)
        if probs.dtype == values.dtype:
            total = dot(probs, values, total, PRECISION)
        elif probs.dtype == tl.float32:
            total = _dot_in_parts(probs, values, total)
        else:
            total = dot(probs, values.to(tl.float32), total, PRECISION)
    out_ptr += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
    store_vectors(out_ptr, total, row_exists, first_column, out_strides[3], V_DIM, V_BLOCK)


def plan_weighted_sum(probs: torch.Tensor, v: torch.Tensor, dtype: torch.dtype | None, out: torch.Tensor) -> Launcher:
    (batch, heads, q_len, k_len), (_, _, kv_heads, v_dim) = probs.shape, v.shape
    group, v_block = group_size(heads, kv_heads), dim_block(v_dim, MAX_V_BLOCK)
    tiles: tuple[Tile, ...]
    if v.dtype == torch.float32:
        tiles = FLOAT32_TILES if exact_precision(v.device) == "ieee" else MIXED_TILES[1:]
    else:
        tiles = FEW_ROWS_TILES if q_len * group <= MIN_DOT else TILES if probs.dtype == v.dtype else MIXED_TILES
    size = v.element_size() if probs.dtype == v.dtype else 4
    tile = first_that_fits(tiles, lambda t: (t.num_stages + 1) * t.keys * (t.rows + v_block) * size, v.device)
    transposed = probs.stride(2) == 1 and probs.stride(3) != 1
    by_rows = probs.mT if transposed else probs
    return follow_matmul_precision(
        v.dtype,
        exact_precision(v.device),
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
            TRANSPOSED=transposed,
            **matrix_arguments(by_rows.shape, probs=by_rows),
            **tile.arguments(),
        ),
    )
