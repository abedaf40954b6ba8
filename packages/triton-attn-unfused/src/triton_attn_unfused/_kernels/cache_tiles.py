"""Tiles for the portable kernels that read a cache. Hopper's were measured; the others are the largest that fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._caches import Stored
from .._runtime.gpu import MIN_DOT, multiprocessors, shared_memory
from .._runtime.sizes import ceil_div
from .tiles import Tile, dim_block, is_hopper, swizzled_alike

# Many heads on one key head are bound by arithmetic, and get wgmma in the portable kernel too.
WGMMA_TILE, WGMMA_CHUNK = Tile(64, 64, 8, 2), 512
TILES = (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2), Tile(16, 16, 4, 2), Tile(16, 16, 4, 1))
CHUNK = 64
ROW_FORMAT_TILES, ROW_FORMAT_CHUNK = (Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)), 128
SCALED_TILE, SCALED_CHUNK = Tile(16, 128, 4, 3), 128  # for fp8 heads up to that wide, 32% less time on an H200
FEW_PROGRAMS = 32  # of 16 rows each; taller tiles would leave too few to fill the GPU
MAX_RESIDENT = 4  # programs on a multiprocessor, which registers limit if shared memory does not


class Tiling(NamedTuple):
    tile: Tile
    chunk: int  # the most elements of a vector in one product
    resident: int  # programs that a multiprocessor holds
    read_ahead: bool = False  # by hand, where Triton does not
    prefetch: bool = False  # to L2, where shared memory is full


def chunk_widths(dim: int, widest: int) -> tuple[int, ...]:
    """Powers of two that cover a vector. All but the last are `widest`."""
    return tuple(dim_block(dim - first, widest) for first in range(0, max(dim, 1), widest))


def key_and_value_widths(dim: int, v_dim: int, widest: int, v_in_k: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    widths, v_widths = chunk_widths(dim, widest), chunk_widths(v_dim, widest)
    return widths, widths[: len(v_widths)] if v_in_k else v_widths


def row_format_chunk(stored: Sequence[Stored]) -> int | None:
    """A width that divides each format's codes, or None if no cache has a row format."""
    quantized = [each.row.quantized for each in stored if each.row]
    return math.gcd(ROW_FORMAT_CHUNK, *quantized) if quantized else None


def tiling_for(q: torch.Tensor, stored: Sequence[Stored], queries: int, group: int, v_in_k: bool) -> Tiling:
    """`stored` lists each source's keys and values. `group` counts the rows that could share a tile of them."""
    dim, v_dim, size, room = q.shape[2], stored[1].dim, q.element_size(), shared_memory(q.device)
    row_chunk, kv_rows = row_format_chunk(stored), queries * stored[0].kv_heads
    quantized = row_chunk is not None

    def bytes_needed(tile: Tile, chunk: int, buffers: int) -> int:
        key, value = sum(chunk_widths(dim, chunk)), 0 if v_in_k else sum(chunk_widths(v_dim, chunk))
        return (tile.rows * (key + tile.keys) + buffers * tile.keys * (key + value)) * size + 1024

    taller = size == 2 and group > 16 and kv_rows * ceil_div(group, MIN_DOT) > FEW_PROGRAMS
    tile, chunk = WGMMA_TILE, row_chunk or WGMMA_CHUNK
    if taller and group > 32 and is_hopper(q.device) and bytes_needed(tile, chunk, tile.num_stages) <= room:
        tensors, blocks = [q, *(each.cache for each in stored)], chunk_widths(dim, chunk) + chunk_widths(v_dim, chunk)
        if all(each.scale is None for each in stored) and swizzled_alike(tensors, blocks):
            return Tiling(tile, chunk, resident=1, prefetch=True)

    rows, chunk = 32 if taller and not quantized else 16, row_chunk or CHUNK
    # With work enough, two programs that take turns to wait for rows beat one that reads further ahead.
    limit = room // 2 if 2 * kv_rows * ceil_div(group, rows) > multiprocessors(q.device) else room
    if size == 2 and max(dim, v_dim) <= SCALED_CHUNK and all(each.scale is not None for each in stored):
        tile = SCALED_TILE._replace(rows=rows)
        if (needed := bytes_needed(tile, SCALED_CHUNK, buffers=1)) <= limit:  # which holds two tiles of fp8
            return Tiling(tile, SCALED_CHUNK, min(room // needed, MAX_RESIDENT))
    for tile in ROW_FORMAT_TILES if quantized else TILES if size == 2 else TILES[-2:]:
        needed = bytes_needed(tile._replace(rows=rows), chunk, max(tile.num_stages - 1, 1))
        if needed <= limit:
            resident = min(room // needed, 2 if quantized else MAX_RESIDENT)
            return Tiling(tile._replace(rows=rows), chunk, resident, read_ahead=quantized)
    return Tiling(tile, chunk, resident=1, read_ahead=quantized)
