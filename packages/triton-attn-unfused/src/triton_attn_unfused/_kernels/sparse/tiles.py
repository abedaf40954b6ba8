"""Sparse attention's splits, and the tiles of its kernel for Hopper. They were measured on an H200."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._runtime.gpu import MIN_DOT, multiprocessors
from ..._runtime.row_formats import LATENT_DIM
from ..._runtime.sizes import ceil_div, maximum, minimum, where
from ..._sparse_sources import Source
from ..cache_tiles import FEW_PROGRAMS
from ..tiles import Tile

MERGE_SPLITS = (4, 16, 64)
# On Hopper, a program that takes several tasks loads the next while it ends the last, which saves 3% on an H200.
# It takes a fixed share, so the tasks must be enough for long and short ones to even out.
PERSISTENT_WAVES = 8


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
