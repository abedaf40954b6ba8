"""`out[batch, head, query, key] = scale * q[batch, query, head] . k[batch, key, head // GROUP]`."""

import torch
import triton
import triton.language as tl

from .._checks import scale_or_default
from .._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, cuda_arch, multiprocessors
from .._runtime.memory import Launcher
from .attention_tiles import choose_tile, vector_blocks
from .blocks import dot_vectors, load_vectors, rows_from, tile_start
from .matrices import key_tile, store_tile
from .tiles import Tile, exact_precision, follow_matmul_precision, group_size, key_run, row_alignment

# A program takes a tile of rows and a share of the keys, small enough to give each multiprocessor this many programs.
WAVES = 8
MAX_SHARE = 2048
TALL_TILE = Tile(128, 64, 8, 4)  # with no values to keep, there is room for it


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", "share"])
def scores_kernel(
    q_ptr, k_ptr, out_ptr, scale, q_len, k_len, kv_heads, share, q_strides, k_strides,
    GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    k_len, splits = aligned(k_len, ALIGN), tl.cdiv(k_len, share)
    batch, kv_head, first_row = tile_start(tl.program_id(0) // splits, q_len, kv_heads, GROUP, ROWS)
    head, query = rows_from(first_row, kv_head, GROUP, ROWS)
    row, exists = (batch * kv_heads * GROUP + head) * q_len + query, query < q_len
    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    queries = (query_ptr, exists, q_strides[3], load_vectors(query_ptr, exists, 0, q_strides[3], DIM, DIM_BLOCK))
    k_ptr += batch * k_strides[0] + kv_head * k_strides[2]

    start = aligned(tl.program_id(0) % splits * share, KEYS)
    for first in runtime_range(start, tl.minimum(start + share, k_len), KEYS):
        key_ptr, key_exists = key_tile(k_ptr, k_strides[1], first, k_len, KEYS, RUN, False)
        products = dot_vectors(queries, (key_ptr, key_exists, k_strides[3], None), DIM, DIM_BLOCK, PRECISION)
        store_tile(out_ptr, row * k_len, exists, first, k_len, products * scale, RUN, ALIGN)


def plan_scores(
    q: torch.Tensor, k: torch.Tensor, scale: float | None, dtype: torch.dtype, out: torch.Tensor
) -> Launcher:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    group, tile = group_size(heads, kv_heads), choose_tile(q, kv_heads, 0)
    if cuda_arch(q.device) == 90 and q.element_size() == 2 and q_len * group > 64 and 64 < dim <= 128:
        tile = TALL_TILE
    row_tiles = batch * kv_heads * ceil_div(q_len * group, tile.rows)
    share = min(ceil_div(row_tiles * k_len + 1, WAVES * multiprocessors(q.device) * tile.keys) * tile.keys, MAX_SHARE)
    return follow_matmul_precision(
        q.dtype,
        exact_precision(q.device),
        lambda precision: Launch(
            scores_kernel,
            row_tiles * ceil_div(k_len, share),
            scale=scale_or_default(scale, dim),
            q_len=q_len,
            k_len=k_len,
            kv_heads=kv_heads,
            share=share,
            q_strides=q.stride(),
            k_strides=k.stride(),
            GROUP=group,
            DIM=dim,
            DIM_BLOCK=vector_blocks(q, 0)[0],
            RUN=key_run(tile, q, row_alignment(k_len), 16 // out.element_size()),
            ALIGN=row_alignment(k_len),
            PRECISION=precision,
            **tile.arguments(),
        ),
    )
