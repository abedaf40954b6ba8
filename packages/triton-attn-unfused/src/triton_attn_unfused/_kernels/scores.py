"""`out[batch, head, query, key] = scale * q[batch, query, head] . k[batch, key, head // GROUP]`."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from .._checks import scale_or_default
from .._runtime.device_functions import aligned, rounded_to, wait_for_earlier_kernels
from .._runtime.launch import MIN_DOT, Launch, ceil_div
from .blocks import dot_queries_with_keys, matrix_rows, tile_rows
from .tiles import Tile, dim_block, follow_matmul_precision, group_size, matrix_arguments, matrix_strides

TILE = Tile(64, 128, 4, 2)
FEW_ROWS_TILE = Tile(MIN_DOT, 128, 4, 2)
FLOAT32_TILE = Tile(32, 64, 4, 2)
DIM_BLOCK_BYTES = 128


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", *matrix_strides("out")])
def scores_kernel(
    q_ptr, k_ptr, out_ptr, scale, q_len, k_len, kv_heads, q_strides, k_strides,
    out_batch_stride, out_head_stride, out_query_stride, out_key_stride,
    GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    key_tiles = tl.cdiv(k_len, KEYS)
    batch, kv_head, head, query = tile_rows(tl.program_id(0) // key_tiles, q_len, kv_heads, GROUP, ROWS)
    key = (tl.program_id(0) % key_tiles * KEYS + tl.arange(0, KEYS)).to(tl.int64)
    row_exists, key_exists = query < q_len, key < aligned(k_len, ALIGN)

    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    key_ptr = k_ptr + batch * k_strides[0] + key * k_strides[1] + kv_head * k_strides[2]
    products = dot_queries_with_keys(
        query_ptr, row_exists, q_strides[3], key_ptr, key_exists, k_strides[3], DIM, DIM_BLOCK, PRECISION
    )
    rows = matrix_rows(batch, head, query, out_batch_stride, out_head_stride, out_query_stride, ALIGN)
    target = rows[:, None] + key[None, :] * out_key_stride
    products = rounded_to(products * scale, out_ptr.dtype.element_ty)
    tl.store(out_ptr + target, products, mask=row_exists[:, None] & key_exists[None, :])


def plan_scores(
    q: torch.Tensor, k: torch.Tensor, scale: float | None, dtype: torch.dtype, out: torch.Tensor
) -> Callable[..., None]:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    group = group_size(heads, kv_heads)
    tile = FLOAT32_TILE if q.dtype == torch.float32 else FEW_ROWS_TILE if q_len * group <= MIN_DOT else TILE
    return follow_matmul_precision(
        q.dtype,
        lambda precision: Launch(
            scores_kernel,
            batch * kv_heads * ceil_div(q_len * group, tile.rows) * ceil_div(k_len, tile.keys),
            scale=scale_or_default(scale, dim),
            q_len=q_len,
            k_len=k_len,
            kv_heads=kv_heads,
            q_strides=q.stride(),
            k_strides=k.stride(),
            GROUP=group,
            DIM=dim,
            DIM_BLOCK=dim_block(dim, DIM_BLOCK_BYTES // q.element_size()),
            PRECISION=precision,
            **matrix_arguments(out.shape, out=out),
            **tile.arguments(),
        ),
    )
