"""`out[batch, head, query, key] = scale * q[batch, query, head] . k[batch, key, head // GROUP]`."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from .._checks import scale_or_default
from .._runtime.device_functions import aligned, wait_for_earlier_kernels
from .._runtime.launch import MIN_DOT, Launch, ceil_div
from .blocks import dot_vectors, rows_from, tile_start
from .matrices import key_order, store_tile
from .tiles import Tile, dim_block, exact_precision, follow_matmul_precision, group_size, key_run, row_alignment

TILE = Tile(64, 128, 4, 2)
FEW_ROWS_TILE = Tile(MIN_DOT, 128, 4, 2)
FLOAT32_TILE = Tile(32, 64, 4, 2)
DIM_BLOCK_BYTES = 128


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads"])
def scores_kernel(
    q_ptr, k_ptr, out_ptr, scale, q_len, k_len, kv_heads, q_strides, k_strides,
    GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    k_len, key_tiles = aligned(k_len, ALIGN), tl.cdiv(k_len, KEYS)
    batch, kv_head, first_row = tile_start(tl.program_id(0) // key_tiles, q_len, kv_heads, GROUP, ROWS)
    head, query = rows_from(first_row, kv_head, GROUP, ROWS)
    first, row_exists = tl.program_id(0) % key_tiles * KEYS, query < q_len
    key = (first + key_order(KEYS, RUN)).to(tl.int64)

    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    key_ptr = k_ptr + batch * k_strides[0] + key * k_strides[1] + kv_head * k_strides[2]
    queries, keys = (query_ptr, row_exists, q_strides[3], None), (key_ptr, key < k_len, k_strides[3], None)
    products = dot_vectors(queries, keys, DIM, DIM_BLOCK, PRECISION)
    rows = ((batch * kv_heads * GROUP + head) * q_len + query) * k_len
    store_tile(out_ptr, rows, row_exists, first, k_len, products * scale, RUN, ALIGN)


def plan_scores(
    q: torch.Tensor, k: torch.Tensor, scale: float | None, dtype: torch.dtype, out: torch.Tensor
) -> Callable[..., None]:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    group = group_size(heads, kv_heads)
    without_tensor_cores = q.dtype == torch.float32 and exact_precision(q.device) == "ieee"
    tile = FLOAT32_TILE if without_tensor_cores else FEW_ROWS_TILE if q_len * group <= MIN_DOT else TILE
    return follow_matmul_precision(
        q.dtype,
        exact_precision(q.device),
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
            RUN=key_run(tile, q, row_alignment(k_len), 16 // out.element_size()),
            ALIGN=row_alignment(k_len),
            **tile.arguments(),
        ),
    )
