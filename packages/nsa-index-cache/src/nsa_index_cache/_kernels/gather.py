"""Copy the key and scale of each packed token out of its page."""

import torch
import triton
import triton.language as tl

from .._gather import gather_op
from .._runtime.device_functions import Indices, is_real, load_entry, matrix, vector, wait_for_earlier_kernels
from .._runtime.device_requests import find_owner
from .._runtime.device_tables import table_group
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .pages import cache_group, locate
from .tiles import GATHER_TILE, NUM_WARPS, key_tile


@triton.jit
def _nearby_requests(cu_seqlens, num_requests, first_token, last_token):
    """A range of requests that holds the owners of these tokens. One wide read saves five dependent ones."""
    step = tl.cdiv(num_requests, 32).to(tl.int64)
    probe = tl.arange(0, 32) * step
    exists = probe < num_requests
    start = load_entry(cu_seqlens, probe, mask=exists)
    low = tl.maximum(tl.sum((exists & (start <= first_token)).to(tl.int32)) - 1, 0) * step
    high = tl.minimum(tl.sum((exists & (start <= last_token)).to(tl.int32)) * step, num_requests)
    return low, (high - low).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def index_gather_kernel(
    cache, table, tokens, keys, scales, FILL: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    first_token = tl.program_id(0).to(tl.int64) * TILE.tokens
    token = first_token + tl.arange(0, TILE.tokens)
    written = token < tokens
    if table.cu_seqlens is None:
        position, listed = token, written
        entry = position // cache.PAGE_SIZE * table.column_stride
    else:
        low, count = _nearby_requests(table.cu_seqlens, table.num_requests, first_token, first_token + TILE.tokens - 1)
        nearby = Indices(table.cu_seqlens.ptr + low * table.cu_seqlens.stride, table.cu_seqlens.stride)
        request, start, owned = find_owner(nearby, count, token, tokens)
        position = token - start
        if not FILL:
            written = owned
        listed = owned & (position // cache.PAGE_SIZE < table.width)
        entry = (low + request) * table.row_stride + position // cache.PAGE_SIZE * table.column_stride
    page = tl.load(table.ptr + entry, mask=listed, other=-1)
    real = is_real(page, cache.num_pages)
    key_ptr, scale_ptr = locate(cache, page, position % cache.PAGE_SIZE)

    if scales is not None:  # read first and written last, so that it overlaps the keys
        scale = tl.load(scale_ptr, mask=real, other=0.0)
    if keys is not None:
        for first in range(0, cache.HEAD_DIM, TILE.columns):
            column = (first + tl.arange(0, TILE.columns))[None, :]
            key = tl.load(key_ptr[:, None] + column, mask=real[:, None] & (column < cache.HEAD_DIM), other=0)
            target = token[:, None] * keys.row_stride + column.to(tl.int64) * keys.column_stride
            tl.store(keys.ptr + target, key, mask=written[:, None] & (column < cache.HEAD_DIM))
    if scales is not None:
        tl.store(scales.ptr + token * scales.stride, scale, mask=written)


@gather_op.plan
def plan_gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    num_tokens: int,
    cu_seqlens: torch.Tensor | None,
    head_dim: int,
    fill: bool,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> Launch:
    tile = key_tile(head_dim, GATHER_TILE)
    return Launch(
        index_gather_kernel,
        ceil_div(num_tokens, tile.tokens),
        cache=cache_group(cache, head_dim),
        table=table_group(page_table, cu_seqlens),
        tokens=num_tokens,
        keys=matrix(keys, tl.uint8),
        scales=vector(scales),
        FILL=fill,
        TILE=tile,
        num_warps=NUM_WARPS,
    )
