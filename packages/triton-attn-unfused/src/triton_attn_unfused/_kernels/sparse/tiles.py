"""Sparse attention's tiles and splits. Hopper's were measured; the others are the largest that fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._runtime.gpu import MIN_DOT, multiprocessors, shared_memory
from ..._runtime.row_formats import LATENT_DIM
from ..._runtime.sizes import ceil_div, maximum, minimum, where
from ..._sparse_sources import Source
from ..tiles import Tile, dim_block, is_hopper, swizzled_alike

# Many heads on one key head are bound by arithmetic, and get wgmma in the portable kernel too.
WGMMA_TILE, WGMMA_CHUNK = Tile(64, 64, 8, 2), 512
TILES = (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2), Tile(16, 16, 4, 2), Tile(16, 16, 4, 1))
CHUNK = 64
ROW_FORMAT_TILES, ROW_FORMAT_CHUNK = (Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)), 128
SCALED_TILE, SCALED_CHUNK = Tile(16, 128, 4, 3), 128  # for fp8 heads up to that wide, 32% less time on an H200
FEW_PROGRAMS = 32  # of 16 rows each; taller tiles would leave too few to fill the GPU
MAX_RESIDENT = 4  # programs on a multiprocessor, which registers limit if shared memory does not
MERGE_SPLITS = (4, 16, 64)
LARGE_BATCH = 2**20  # with `batch_invariant`, every batch gets the tile of this one, and is not split
# On Hopper, a program that takes several tasks loads the next while it ends the last, which saves 3% on an H200.
# It takes a fixed share, so the tasks must be enough for long and short ones to even out.
PERSISTENT_WAVES = 8


class Tiling(NamedTuple):
    tile: Tile
    chunk: int  # the most elements of a vector in one product
    resident: int  # programs that a multiprocessor holds
    read_ahead: bool = False  # by hand, where Triton does not
    prefetch: bool = False  # to L2, where shared memory is full


class HopperConfig(NamedTuple):
    kv_heads: int
    group: int  # heads for each key head
    heads: int  # of a task
    head_axis: int  # of the products
    has_rope: bool
    scale_words: int  # the most that a row has; 0 if no source has a row format
    fetches_ahead: bool  # the next tile's codes, if shared memory has room for them
    keeps_largest: bool  # of the logits
    # For the softmax, and for the sum of values. The launch's own warps load the rows, in the registers that are left.
    warps: tuple[int, int]
    registers: tuple[int, int]


def chunk_widths(dim: int, widest: int) -> tuple[int, ...]:
    """Powers of two that cover a vector. All but the last are `widest`."""
    return tuple(dim_block(dim - first, widest) for first in range(0, max(dim, 1), widest))


def tiling_for(q: torch.Tensor, sources: Sequence[Source], queries: int, group: int, v_in_k: bool) -> Tiling:
    dim, v_dim, size, room = q.shape[2], sources[0].values.dim, q.element_size(), shared_memory(q.device)
    stored = [each for source in sources for each in (source.keys, source.values)]
    quantized, kv_rows = [each.row.quantized for each in stored if each.row], queries * stored[0].kv_heads
    row_chunk = math.gcd(ROW_FORMAT_CHUNK, *quantized) if quantized else None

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
            return Tiling(tile._replace(rows=rows), chunk, resident, read_ahead=bool(quantized))
    return Tiling(tile, chunk, resident=1, read_ahead=bool(quantized))


def hopper_config(
    sources: Sequence[Source], queries: int, group: int, keeps_largest: bool
) -> tuple[Tile, HopperConfig]:
    keys = sources[0].keys
    scale_words = max(each.keys.row.scale_bytes // 4 if each.keys.row else 0 for each in sources)
    is_few = queries * keys.kv_heads * ceil_div(group, MIN_DOT) <= FEW_PROGRAMS
    heads = 16 if group <= 16 or is_few else 32 if group <= 32 else 64
    if heads == 64:  # the sums take 128 registers in each of 256 threads
        loading_warps, warps, registers = 4, (4, 8), (72, 160) if scale_words else (104, 168)
    elif scale_words:  # decoding is the slowest part
        loading_warps, warps, registers = 8, (4, 4), (120, 168)
    else:
        loading_warps, warps, registers = 4, (4, 4), (168, 168)
    config = HopperConfig(
        kv_heads=keys.kv_heads,
        group=group,
        heads=heads,
        head_axis=int(heads < 64),
        has_rope=keys.dim > LATENT_DIM,
        scale_words=scale_words,
        fetches_ahead=scale_words > 0 and heads < 64,
        keeps_largest=keeps_largest,
        warps=warps,
        registers=registers,
    )
    return Tile(heads, 64, loading_warps, 1, registers=2048 // (loading_warps + sum(warps)) // 8 * 8), config


def hopper_programs(tasks: int, device: torch.device) -> int:
    return where(tasks > PERSISTENT_WAVES * multiprocessors(device), multiprocessors(device), tasks)


def split_size(tasks: int, k: int, tile: Tile, resident: int, device: torch.device) -> int:
    """How many of a query's slots one program takes, so that the GPU is full."""
    most_splits = minimum(maximum(resident * multiprocessors(device) // maximum(tasks, 1), 1), MERGE_SPLITS[-1])
    return maximum(ceil_div(k, most_splits * tile.keys), 1) * tile.keys
