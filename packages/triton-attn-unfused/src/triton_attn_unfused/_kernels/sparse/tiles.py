"""Sparse attention's splits, and the tiles of its kernel for Hopper. They were measured on an H200."""

import torch

from ..._runtime.gpu import MIN_DOT, multiprocessors
from ..._runtime.sizes import ceil_div, maximum, minimum, where
from ..cache_tiles import FEW_PROGRAMS
from ..tiles import Tile

MERGE_SPLITS = (4, 16, 64)
# On Hopper, a program that takes several tasks loads the next while it ends the last, which saves 3% on an H200.
# It takes a fixed share, so the tasks must be enough for long and short ones to even out.
PERSISTENT_WAVES = 8


def hopper_heads(queries: int, kv_heads: int, group: int) -> int:
    """How many a task of the Gluon kernel takes."""
    is_few = queries * kv_heads * ceil_div(group, MIN_DOT) <= FEW_PROGRAMS
    return 16 if group <= 16 or is_few else 32 if group <= 32 else 64


def hopper_programs(tasks: int, device: torch.device) -> int:
    return where(tasks > PERSISTENT_WAVES * multiprocessors(device), multiprocessors(device), tasks)


def split_size(tasks: int, k: int, tile: Tile, resident: int, device: torch.device) -> int:
    """How many of a query's slots one program takes, so that the GPU is full."""
    most_splits = minimum(maximum(resident * multiprocessors(device) // maximum(tasks, 1), 1), MERGE_SPLITS[-1])
    return maximum(ceil_div(k, most_splits * tile.keys), 1) * tile.keys
