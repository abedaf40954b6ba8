"""Sparse attention's splits, and the tiles of its kernel for Hopper. They were measured on an H200."""

from collections.abc import Sequence

import torch

from ..._caches import Stored
from ..._runtime.gpu import MIN_DOT, multiprocessors
from ..._runtime.sizes import ceil_div, maximum, minimum, where
from ..cache_tiles import CHUNK, FEW_PROGRAMS, row_format_chunk
from ..tiles import Tile, is_hopper, swizzled_alike

MERGE_SPLITS = (4, 16, 64)
MERGE_PROBS = 1024  # that the merge rescales at a time
MAX_UNSCANNED_TILES = 4  # scan for trailing padding only in splits of more tiles than this
SCAN, HOPPER_SCAN = 1024, 2048  # slots that such a scan reads at a time
# On Hopper, a program that takes several tasks loads the next while it ends the last, which saves 3% on an H200.
# It takes a fixed share, so the tasks must be enough for long and short ones to even out.
PERSISTENT_WAVES = 8
# Each tile of slots adds to q's gradient, so a long one saves atomics: with 16 heads, a quarter of the time.
HOPPER_BACKWARD_TILE, BACKWARD_TILE, SMALL_BACKWARD_TILE = Tile(64, 128, 8, 3), Tile(32, 128, 4, 2), Tile(32, 32, 4, 2)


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


def backward_tile(q: torch.Tensor, out_grad: torch.Tensor, stored: Sequence[Stored], group: int) -> tuple[Tile, int]:
    """A tile, and the width of a chunk. `stored` lists each source's keys and values."""
    if chunk := row_format_chunk(stored):
        return SMALL_BACKWARD_TILE, chunk
    tensors = [q, out_grad, *(each.cache for each in stored)]
    is_16_bit = all(each.element_size() == 2 for each in tensors)
    if is_hopper(q.device) and is_16_bit and group > 32 and swizzled_alike(tensors, [CHUNK]):
        return HOPPER_BACKWARD_TILE, CHUNK
    tile = BACKWARD_TILE if q.element_size() == 2 else SMALL_BACKWARD_TILE
    return tile if group > MIN_DOT else tile._replace(rows=MIN_DOT), CHUNK
