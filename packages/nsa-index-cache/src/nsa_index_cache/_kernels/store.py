"""Copy each token's key and scale to its slot."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import load_entry, load_slots, matrix, slots_group, vector, wait_for_earlier_kernels
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .._store import store_op
from .pages import cache_group, locate_slots
from .tiles import NUM_WARPS, STORE_TILE, key_tile


@triton.jit
def index_store_kernel(cache, slots, keys, scales, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TILE.tokens + tl.arange(0, TILE.tokens)
    exists = token < slots.length
    # The sources are read whatever the slot holds, and before any store, so that the loads overlap.
    if scales is not None:
        scale = load_entry(scales, token, mask=exists)
    key_ptr, scale_ptr, real = locate_slots(cache, load_slots(slots, token), slots.skipped)

    if keys is not None:
        for first in range(0, cache.HEAD_DIM, TILE.columns):
            column = (first + tl.arange(0, TILE.columns))[None, :]
            source = token[:, None] * keys.row_stride + column.to(tl.int64) * keys.column_stride
            key = tl.load(keys.ptr + source, mask=exists[:, None] & (column < cache.HEAD_DIM))
            tl.store(key_ptr[:, None] + column, key, mask=real[:, None] & (column < cache.HEAD_DIM))
    if scales is not None:
        tl.store(scale_ptr, scale, mask=real)


@store_op.plan
def plan_store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
    head_dim: int,
    skip_slot: int | None,
) -> Launch:
    tile = key_tile(head_dim, STORE_TILE)
    return Launch(
        index_store_kernel,
        ceil_div(slots.shape[0], tile.tokens),
        cache=cache_group(cache, head_dim),
        slots=slots_group(slots, skip_slot),
        keys=matrix(keys, tl.uint8),
        scales=vector(scales),
        TILE=tile,
        num_warps=NUM_WARPS,
    )
