"""What every choice of tile builds on, and the tiles that merge splits and shards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._runtime.gpu import MIN_DOT, cuda_arch, shared_memory
from .._runtime.sizes import ceil_div, next_power_of_2

WIDEST_SWIZZLE = 64  # in 16-bit elements
LARGE_BATCH = 2**20  # with `batch_invariant`, every batch gets the tile of this one, and is not split
THREE_PROGRAMS, FOUR_PROGRAMS = 168, 128  # the registers with which so many of four warps fit a multiprocessor


class Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    registers: int | None = None  # a cap for each thread, on NVIDIA GPUs

    def compiler_options(self) -> dict[str, Any]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": self.registers}


def is_hopper(device: torch.device) -> bool:
    return cuda_arch(device) == 90


def dim_block(dim: int, limit: int) -> int:
    return min(max(next_power_of_2(dim), MIN_DOT), limit)


def first_that_fits(tiles: Sequence[Tile], bytes_needed: Callable[[Tile], int], device: torch.device) -> Tile:
    """The first of `tiles` that the GPU has room for. The last must fit everywhere."""
    return next((tile for tile in tiles if bytes_needed(tile) <= shared_memory(device)), tiles[-1])


def swizzled_alike(tensors: Sequence[torch.Tensor], blocks: Sequence[int]) -> bool:
    """Whether tiles of these tensors' vectors, this many elements wide, all have one swizzle pattern in shared memory.

    A kernel with two kinds of product may use wgmma only then. Where two patterns take turns at one address, the ptxas
    of Triton 3.4 to 3.7 can leave a descriptor unset: results are wrong, or the GPU faults.
    """
    patterns = {min(block, WIDEST_SWIZZLE) for block in blocks}
    if tensors[0].dtype == torch.float32 and min(patterns) < WIDEST_SWIZZLE // 2:  # tf32 values lie along their keys
        return False
    return len(patterns) == 1 and all(tensor.stride(-1) == 1 for tensor in tensors)


# Merging splits and shards.

MERGE_ELEMENTS, MERGE_COLUMNS, SHARDS_ELEMENTS = 4096, 512, 1024


class MergeTile(NamedTuple):
    splits: int
    columns: int
    per_row: int  # programs


def merge_tile(splits: int, v_dim: int, heights: Sequence[int]) -> MergeTile:
    height = next((each for each in heights[:-1] if splits <= each), heights[-1])
    columns = dim_block(v_dim, min(MERGE_ELEMENTS // height, MERGE_COLUMNS))
    return MergeTile(height, columns, max(ceil_div(v_dim, columns), 1))


class ShardsTile(NamedTuple):
    rows: int
    columns: int
    per_row: int  # programs


def shards_tile(v_dim: int) -> ShardsTile:
    columns = dim_block(v_dim, MERGE_COLUMNS)
    return ShardsTile(SHARDS_ELEMENTS // columns, columns, max(ceil_div(v_dim, columns), 1))
