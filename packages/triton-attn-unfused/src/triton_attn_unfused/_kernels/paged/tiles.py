"""Paged attention's tiles and splits. Hopper's were measured on an H200; the others are the largest that fit."""

from typing import NamedTuple

import torch

from ..._caches import Stored
from ..._runtime.gpu import MIN_DOT, shared_memory
from ..._runtime.sizes import ceil_div, minimum
from ..cache_tiles import Tiling, tiling_for
from ..tiles import LARGE_BATCH, Tile, dim_block, is_hopper, swizzled_alike

FEW_ROWS = MIN_DOT  # a request's rows are its queries times the heads that share a key head
NARROW_TILE, NARROW_DIM = Tile(64, 64, 4, 2), 128
WIDE_ROWS = 32  # of the portable kernel, for wider heads
FP8_TILE, FP8_CHUNK = Tile(FEW_ROWS, 64, 4, 2), 128
SCHEDULE_TASKS = 32  # that one program writes
MANY_SPLITS = 16  # with room in a wave for more than so many of each request, the merge reads more at a time


class SplitCosts(NamedTuple):
    """In keys."""

    least: int  # that a split has
    task: int  # what a task costs besides its keys, which is mostly its partial result


class MergeConfig(NamedTuple):
    """What one program takes of a tile, and how many programs share the tile."""

    group: int
    v_dim: int
    splits: int  # at a time
    rows: int
    columns: int
    row_blocks: int
    column_blocks: int


def portable_tiling(q: torch.Tensor, keys: Stored, values: Stored | None, v_in_k: bool, many_rows: bool) -> Tiling:
    read = [keys] if values is None else [keys, values]
    if many_rows and q.element_size() == 2 and max(each.dim for each in read) <= NARROW_DIM:
        tensors, blocks = [q, *(each.cache for each in read)], [dim_block(each.dim, NARROW_DIM) for each in read]
        if not is_hopper(q.device) or (all(each.scale is None for each in read) and swizzled_alike(tensors, blocks)):
            return Tiling(NARROW_TILE, NARROW_DIM, resident=2)
    return tiling_for(q, [keys, values or keys], LARGE_BATCH, WIDE_ROWS if many_rows else FEW_ROWS, v_in_k)


def fp8_resident(keys: Stored, values: Stored, v_in_k: bool) -> int:
    """How many programs of the Gluon kernel for fp8 a multiprocessor holds."""
    stage = FP8_TILE.keys * (keys.cache.shape[-1] + (0 if v_in_k else values.dim))
    needed = FP8_TILE.num_stages * stage + 3 * FEW_ROWS * keys.dim + 4096
    return min(shared_memory(keys.cache.device) // needed, 4 if values.dim <= FP8_CHUNK else 2)  # by their registers


def split_costs(many_rows: bool, v_dim: int) -> SplitCosts:
    return SplitCosts(512, 256) if many_rows else SplitCosts(128, 256 if v_dim > 256 else 64)


def most_partials(wave: int, row_tiles: int, many_rows: bool) -> int:
    """One wave fills the GPU. More let short tasks even out long ones, but each leaves a partial result to merge."""
    return wave + minimum(4 * row_tiles, (1 if many_rows else 3) * wave)


def schedule_block(requests: int) -> tuple[int, int]:
    """How many requests the schedule reads at a time, and its warps. The short block saves 2 µs."""
    return (32, 4) if requests + 2 <= 32 else (128, 8)


def merge_config(group: int, v_dim: int, rows: int, many_splits: bool) -> MergeConfig:
    """`rows` is the most that a tile has."""
    if many_splits or rows > FEW_ROWS:
        splits, height, widest = (64, 1, 64) if many_splits else (2, 16, 128)
    else:
        splits, height, widest = (8, 1, 512) if v_dim > 256 else (8, 4, 128)
    columns = dim_block(v_dim, widest)
    return MergeConfig(group, v_dim, splits, height, columns, ceil_div(rows, height), max(ceil_div(v_dim, columns), 1))
