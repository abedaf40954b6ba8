"""`out[batch, head, query, key] = scale * q[batch, query, head] . k[batch, key, head // group]`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._checks import scale_or_default
from ..._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from ..._runtime.plan import Launch
from ..._runtime.sizes import ceil_div
from ..._stages import scores_op
from ..dense.tiles import vector_blocks
from ..matrices import key_run, key_tile, row_alignment, store_tile
from ..precision import dot_precision
from ..vectors import (
    Vectors,
    dot_vectors,
    group_size,
    head_pointer,
    heads_group,
    load_vectors,
    rows_from,
    tile_start,
    vector_pointers,
)
from .tiles import scores_split_keys, scores_tile


class Config(NamedTuple):
    group: int
    dim: int
    dim_block: int
    rows: int
    keys: int
    run: int
    align: int
    precision: str


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", "split_keys"])
def scores_kernel(
    q, k, out_ptr, scale, q_len, k_len, kv_heads, split_keys, CONFIG: tl.constexpr, OVERLAP: tl.constexpr
):
    """A program takes a tile of rows and `split_keys` of the keys."""
    wait_for_earlier_kernels(OVERLAP)
    k_len, splits = aligned(k_len, CONFIG.align), tl.cdiv(k_len, split_keys)
    batch, kv_head, first_row = tile_start(tl.program_id(0) // splits, q_len, kv_heads, CONFIG.group, CONFIG.rows)
    head, query = rows_from(first_row, kv_head, CONFIG.group, CONFIG.rows)
    row, exists = (batch * kv_heads * CONFIG.group + head) * q_len + query, query < q_len
    q_ptr = vector_pointers(q, batch, query, head)
    loaded = load_vectors(q_ptr, exists, 0, q.dim_stride, CONFIG.dim, CONFIG.dim_block)
    queries, k_ptr = Vectors(q_ptr, exists, q.dim_stride, loaded), head_pointer(k, batch, kv_head)

    start = aligned(tl.program_id(0) % splits * split_keys, CONFIG.keys)
    for first in runtime_range(start, tl.minimum(start + split_keys, k_len), CONFIG.keys):
        key_ptr, key_exists = key_tile(k_ptr, k.seq_stride, first, k_len, CONFIG.keys, CONFIG.run, False)
        keys = Vectors(key_ptr, key_exists, k.dim_stride, None)
        products = dot_vectors(queries, keys, CONFIG.dim, CONFIG.dim_block, CONFIG.precision)
        store_tile(out_ptr, row * k_len, exists, first, k_len, products * scale, CONFIG.run, CONFIG.align)


@scores_op.plan
def plan_scores(q: torch.Tensor, k: torch.Tensor, scale: float | None, out: torch.Tensor) -> Launch:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    group, align = group_size(heads, kv_heads), row_alignment(k_len)
    tile = scores_tile(q, q_len * group)
    row_tiles = batch * kv_heads * ceil_div(q_len * group, tile.rows)
    split_keys = scores_split_keys(row_tiles, k_len, tile, q.device)
    config = Config(
        group=group,
        dim=dim,
        dim_block=vector_blocks(q, 0)[0],
        rows=tile.rows,
        keys=tile.keys,
        run=key_run(tile, q, align, 16 // out.element_size()),
        align=align,
        precision=dot_precision(q),
    )
    return Launch(
        scores_kernel,
        row_tiles * ceil_div(k_len, split_keys),
        q=heads_group(q),
        k=heads_group(k),
        out_ptr=out,
        scale=scale_or_default(scale, dim),
        q_len=q_len,
        k_len=k_len,
        kv_heads=kv_heads,
        split_keys=split_keys,
        CONFIG=config,
        **tile.compiler_options(),
    )
