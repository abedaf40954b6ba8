"""`softmax(logits) @ v`, streaming over the keys with a running peak and total, so that no score is stored."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from .._checks import scale_or_default
from .._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import MIN_DOT, Launch, ceil_div, strides_of
from .blocks import (
    dot,
    dot_queries_with_keys,
    finite_or_zero,
    load_vectors,
    mask_logits,
    matrix_rows,
    reciprocal_or_one,
    store_vectors,
    tile_rows,
)
from .tiles import (
    Tile,
    dim_block,
    first_that_fits,
    follow_matmul_precision,
    group_size,
    matrix_arguments,
    matrix_strides,
)

TILES = (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 1))
FEW_ROWS_TILES = (Tile(MIN_DOT, 64, 4, 3), Tile(MIN_DOT, 32, 4, 2), Tile(MIN_DOT, 32, 4, 1))
FLOAT32_TILES = (Tile(32, 32, 4, 2), Tile(32, 32, 4, 1))
# Queries up to this wide stay on the chip; wider ones are read again for each tile of keys, a piece at a time.
# Wider values are split among programs.
BLOCK_BYTES = 512
PIECE_BYTES = 128


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", *matrix_strides("mask")])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, mask_ptr, alibi_ptr, out_ptr, scale, q_len, k_len, kv_heads, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride, alibi_stride, out_strides,
    CAUSAL: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    V_TILES: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK
    k_len = aligned(k_len, ALIGN)
    batch, kv_head, head, query = tile_rows(tl.program_id(0) // V_TILES, q_len, kv_heads, GROUP, ROWS)
    first_column, row_exists = tl.program_id(0) % V_TILES * V_BLOCK, query < q_len
    position = query.to(tl.int32) + (k_len - q_len)
    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    k_ptr += batch * k_strides[0] + kv_head * k_strides[2]
    v_ptr += batch * v_strides[0] + kv_head * v_strides[2]
    mask_rows = matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, ALIGN)
    if DIM <= DIM_BLOCK:
        queries = load_vectors(query_ptr, row_exists, 0, q_strides[3], DIM, DIM_BLOCK)
    if alibi_ptr is not None:
        slope = tl.load(alibi_ptr + head * alibi_stride).to(tl.float32)
    end = k_len
    if CAUSAL:
        end = tl.minimum(tl.max(position, 0) + 1, k_len)

    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, V_BLOCK], tl.float32)
    for first in runtime_range(0, end, KEYS):
        key = first + tl.arange(0, KEYS)
        key_ptr = k_ptr + key.to(tl.int64) * k_strides[1]
        if DIM <= DIM_BLOCK:
            keys = load_vectors(key_ptr, key < k_len, 0, k_strides[3], DIM, DIM_BLOCK)
            logits = dot(queries, tl.trans(keys), tl.zeros([ROWS, KEYS], tl.float32), PRECISION)
        else:
            logits = dot_queries_with_keys(
                query_ptr, row_exists, q_strides[3], key_ptr, key < k_len, k_strides[3], DIM, DIM_BLOCK, PRECISION
            )
        logits *= scale
        if alibi_ptr is not None:
            logits -= slope[:, None] * tl.abs(position[:, None] - key[None, :]).to(tl.float32)
        logits = mask_logits(logits, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride, CAUSAL)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = finite_or_zero(new_peak)
        weights, decay = tl.exp(logits - shift[:, None]), tl.exp(peak - shift)
        value_ptr = v_ptr + key.to(tl.int64) * v_strides[1]
        values = load_vectors(value_ptr, key < k_len, first_column, v_strides[3], V_DIM, V_BLOCK)
        result = dot(weights, values, result * decay[:, None], PRECISION)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    out_ptr += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
    result *= reciprocal_or_one(total)[:, None]
    store_vectors(out_ptr, result, row_exists, first_column, out_strides[3], V_DIM, V_BLOCK)


def plan_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    alibi: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    out: torch.Tensor,
) -> Callable[..., None]:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    group, size = group_size(heads, kv_heads), q.element_size()
    block = dim_block(dim, (BLOCK_BYTES if dim * size <= BLOCK_BYTES else PIECE_BYTES) // size)
    v_block = dim_block(v_dim, BLOCK_BYTES // size)

    def bytes_needed(tile: Tile) -> int:
        stage = tile.keys * (block + v_block) * size + (0 if mask is None else tile.keys * tile.rows * 4)
        queries = tile.rows * block * size * (1 if dim <= block else tile.num_stages)
        return tile.num_stages * stage + queries + tile.rows * tile.keys * 4

    tiles = FLOAT32_TILES if q.dtype == torch.float32 else FEW_ROWS_TILES if q_len * group <= MIN_DOT else TILES
    tile = first_that_fits(tiles, bytes_needed, q.device)
    return follow_matmul_precision(
        q.dtype,
        lambda precision: Launch(
            attention_kernel,
            batch * kv_heads * ceil_div(q_len * group, tile.rows) * ceil_div(v_dim, v_block),
            scale=scale_or_default(scale, dim),
            q_len=q_len,
            k_len=k_len,
            kv_heads=kv_heads,
            q_strides=q.stride(),
            k_strides=k.stride(),
            v_strides=v.stride(),
            alibi_stride=strides_of(alibi, 1)[0],
            out_strides=out.stride(),
            CAUSAL=causal,
            GROUP=group,
            DIM=dim,
            DIM_BLOCK=block,
            V_DIM=v_dim,
            V_BLOCK=v_block,
            PRECISION=precision,
            **matrix_arguments((batch, heads, q_len, k_len), mask=mask),
            **tile.arguments(),
        ),
    )
