"""`merge`: each shard's output, weighted by the softmax of the shards' log-sum-exps."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._merge import merge_op
from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.plan import Launch, Unspecialized
from .._runtime.sizes import ceil_div
from .online_softmax import finite_or_zero, reciprocal_or_one
from .tiles import shards_tile
from .vectors import Heads, heads_group, load_vectors, store_vectors, vector_pointers


class Lses(NamedTuple):
    ptr: Any
    batch_stride: Unspecialized  # from shard to shard
    seq_stride: int
    head_stride: int


@triton.jit(do_not_specialize=["queries"])
def merge_shards_kernel(
    outs, lses, out, lse_ptr, queries, SHARDS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    row = (tl.program_id(0) // TILE.per_row).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    query, head, first = row // HEADS, row % HEADS, tl.program_id(0) % TILE.per_row * TILE.columns
    exists, row_max = query < queries, tl.full([TILE.rows], float("-inf"), tl.float32)
    row_sum, acc = tl.zeros([TILE.rows], tl.float32), tl.zeros([TILE.rows, TILE.columns], tl.float32)
    outs_ptr, lses_ptr = vector_pointers(outs, 0, query, head), vector_pointers(lses, 0, query, head)
    for _ in range(SHARDS):
        lse = tl.load(lses_ptr, mask=exists, other=0)
        vectors = load_vectors(outs_ptr, exists, first, outs.dim_stride, DIM, TILE.columns).to(tl.float32)
        is_empty = tl.abs(lse) == float("inf")
        lse = tl.where(is_empty, float("-inf"), lse)
        new_max = tl.maximum(row_max, lse)
        weight, rescale = tl.exp(lse - finite_or_zero(new_max)), tl.exp(row_max - finite_or_zero(new_max))
        acc = acc * rescale[:, None] + tl.where(is_empty[:, None], 0.0, vectors) * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + weight
        outs_ptr, lses_ptr = outs_ptr + outs.batch_stride, lses_ptr + lses.batch_stride
    result = acc * reciprocal_or_one(row_sum)[:, None]
    store_vectors(vector_pointers(out, 0, query, head), result, exists, first, out.dim_stride, DIM, TILE.columns)
    if first == 0:
        tl.store(lse_ptr + row, row_max + tl.log(row_sum), mask=exists)


@merge_op.plan
def plan_merge(outs: torch.Tensor, lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Launch:
    (shards, queries, heads, dim), tile = outs.shape, shards_tile(outs.shape[3])
    return Launch(
        merge_shards_kernel,
        ceil_div(queries * heads, tile.rows) * tile.per_row,
        outs=heads_group(outs),
        lses=Lses(lses, *lses.stride()),
        out=Heads(out, 0, *out.stride()),
        lse_ptr=lse,
        queries=queries,
        SHARDS=shards,
        HEADS=max(heads, 1),
        DIM=dim,
        TILE=tile,
    )
