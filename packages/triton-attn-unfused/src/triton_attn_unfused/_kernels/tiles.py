"""Tiles and splits, except for kernels that read a cache. Hopper's were measured; others are the largest that fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._runtime.gpu import MIN_DOT, TRITON_RELEASE, cuda_arch, multiprocessors, shared_memory
from .._runtime.sizes import ceil_div, maximum, minimum, power_of_two_above

WIDEST_SWIZZLE = 64  # in 16-bit elements
LARGE_BATCH = 2**20  # with `batch_invariant`, every batch gets the tile of this one, and is not split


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
    return min(max(power_of_two_above(dim), MIN_DOT), limit)


def _first_that_fits(tiles: Sequence[Tile], bytes_needed: Callable[[Tile], int], device: torch.device) -> Tile:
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


# Dense attention, and the `scores` stage.

DENSE_TILES = (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 1))
DENSE_FEW_ROWS_TILES = (Tile(MIN_DOT, 64, 4, 3), Tile(MIN_DOT, 32, 4, 2), Tile(MIN_DOT, 32, 4, 1))
DENSE_FLOAT32_TILES = (Tile(32, 32, 4, 2), Tile(32, 32, 4, 1))
THREE_PROGRAMS, FOUR_PROGRAMS = 168, 128  # the registers with which so many of four warps fit a multiprocessor
# Vectors up to this wide stay on the chip; wider ones are read again for each tile, a chunk at a time.
# Wider values are divided among programs.
BLOCK_BYTES, CHUNK_BYTES = 512, 128
MIN_SPLIT_KEYS = 128
DENSE_RESIDENT = 2  # programs on a multiprocessor that keep memory busy
DENSE_MERGE_SPLITS = (16, 256)

BACKWARD_TILES = (Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 16, 4, 1), Tile(16, 16, 4, 1))
HOPPER_BACKWARD_TILES = {  # by the size of an element and the widest block
    (2, 64): (Tile(64, 64, 4, 3), Tile(32, 64, 4, 3, THREE_PROGRAMS)),
    (2, 128): (Tile(128, 64, 8, 3), Tile(32, 64, 4, 3)),
    (2, 256): (Tile(128, 32, 8, 3), Tile(64, 64, 8, 2)),
    (4, 64): (Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    (4, 128): (Tile(64, 32, 4, 2), Tile(32, 128, 8, 1)),
}
SECTION_BYTES = 2**25  # of queries and gradients of the output, which L2 must hold

HOPPER_SCORES_TILE = Tile(128, 64, 8, 4)  # with no values to keep, there is room for it
SCORES_WAVES, MAX_SCORES_SPLIT_KEYS = 8, 2048


def vector_blocks(q: torch.Tensor, v_dim: int, batch_invariant: bool = False) -> tuple[int, int]:
    """How many elements of a key, and of a value, a tile holds."""
    dim, size = q.shape[3], q.element_size()
    # PyTorch sums a lone float32 query's products as a tree. Only short chunks are about as exact.
    is_lone = size == 4 and BLOCK_BYTES // 2 < dim * size <= BLOCK_BYTES and not batch_invariant and q.shape[1] == 1
    block = dim_block(dim, (BLOCK_BYTES if dim * size <= BLOCK_BYTES and not is_lone else CHUNK_BYTES) // size)
    return block, dim_block(v_dim, BLOCK_BYTES // size)


def _hopper_dense_tile(q: torch.Tensor, rows: int, v_dim: int, mask_bytes: int) -> Tile | None:
    widest = max(q.shape[3], v_dim)
    if q.dtype == torch.float32:
        if rows <= MIN_DOT:
            return Tile(MIN_DOT, 64 if widest <= 128 else 32, 4, 2)
        return Tile(64, 64, 4, 2) if widest <= 64 else Tile(128, 32, 8, 2) if rows > 64 else Tile(64, 32, 4, 2)
    if rows <= MIN_DOT or widest > 256:
        return None
    if widest <= 64:
        return Tile(64, 64, 4, 3, THREE_PROGRAMS if mask_bytes else FOUR_PROGRAMS)
    if widest <= 128:
        return Tile(128, 64, 8, 3) if mask_bytes and rows > 64 else Tile(64, 64, 4, 3)
    return Tile(128, 32, 8, 3) if rows > 64 else None


def _dense_tile(q: torch.Tensor, rows: int, v_dim: int, mask_bytes: int) -> Tile:
    dim, size, (block, v_block) = q.shape[3], q.element_size(), vector_blocks(q, v_dim)
    if is_hopper(q.device) and (tile := _hopper_dense_tile(q, rows, v_dim, mask_bytes)):
        return tile

    def bytes_needed(tile: Tile) -> int:
        stage = tile.keys * ((block + v_block) * size + tile.rows * mask_bytes)
        queries = tile.rows * block * size * (1 if dim <= block else tile.num_stages)
        return tile.num_stages * stage + queries + tile.rows * tile.keys * 4

    tiles = DENSE_FLOAT32_TILES if size == 4 else DENSE_FEW_ROWS_TILES if rows <= MIN_DOT else DENSE_TILES
    return _first_that_fits(tiles, bytes_needed, q.device)


def attention_tile(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, rows: int, mask_bytes: int) -> Tile:
    """`rows` counts a key head's queries. `mask_bytes` is the size of a mask's element if every tile reads it."""
    v_dim = 0 if v is None else v.shape[3]
    tile = _dense_tile(q, rows, v_dim, mask_bytes)
    uses_wgmma = tile.rows >= 64 and is_hopper(q.device)
    if uses_wgmma and v is not None and not swizzled_alike((q, k, v), vector_blocks(q, v_dim)):
        return Tile(32, tile.keys, 4, tile.num_stages)
    return tile


def for_probs(tile: Tile, alignment: int) -> Tile:
    """The tile, with more registers where storing probabilities needs them: if unaligned, and always on Triton 3.9."""
    needs_more = alignment == 1 or TRITON_RELEASE >= (3, 9)
    return tile._replace(registers=THREE_PROGRAMS) if tile.registers and needs_more else tile


def key_mass_tile(q: torch.Tensor, mask_bytes: int) -> Tile:
    # Here it is the queries that are read ahead, which leaves no room for a tall tile.
    return _dense_tile(q, minimum(q.shape[1], 64), 0, mask_bytes)


def gradient_blocks(q: torch.Tensor, v_dim: int) -> tuple[int, int]:
    """`vector_blocks` for the backward pass, where a block is also what one program sums."""
    limit = BLOCK_BYTES // q.element_size()
    return dim_block(q.shape[3], limit), dim_block(v_dim, limit)


def backward_tiles(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out_grad: torch.Tensor, mask_bytes: int
) -> tuple[Tile, Tile]:
    """For the gradient of q, and for those of k and v."""
    size, blocks = q.element_size(), gradient_blocks(q, v.shape[3])
    is_whole = max(q.shape[3], v.shape[3]) <= max(blocks)
    if is_hopper(q.device) and is_whole and swizzled_alike((q, k, v, out_grad), blocks):
        for_q, for_kv = HOPPER_BACKWARD_TILES[size, max(*blocks, 64)]
        if not mask_bytes:  # whose tiles need room too
            return for_q, for_kv
        return for_q._replace(num_stages=2), for_kv._replace(keys=64)

    def bytes_needed(tile: Tile) -> int:
        vectors = (tile.rows + tile.num_stages * tile.keys) * sum(blocks) * size
        return vectors + tile.rows * tile.keys * (8 + tile.num_stages * mask_bytes)

    # On Hopper the first would use wgmma. With wider vectors it would spill.
    tiles = BACKWARD_TILES if size == 2 and max(blocks) <= 128 and not is_hopper(q.device) else BACKWARD_TILES[1:]
    tile = _first_that_fits(tiles, bytes_needed, q.device)
    return tile, Tile(tile.keys, tile.rows, 8 if sum(blocks) > 256 else 4, tile.num_stages)


def backward_section(rows: int, row_bytes: int) -> int:
    """How many key heads to interleave under a causal mask, so that no long program starts last.

    On an H200 that saves a sixth of the time of both passes, with 32 heads on 8 and 2,048 tokens.
    """
    return maximum(SECTION_BYTES // (rows * row_bytes), 1)


def dense_splits(programs: int, keys: int, device: torch.device) -> int | None:
    """Into how many splits to cut the keys that each program sees, so that the GPU is full. None for no split-K."""
    wanted = DENSE_RESIDENT * multiprocessors(device) // maximum(programs, 1)
    if (keys > 4 * MIN_SPLIT_KEYS) & (wanted > 1):  # fewer keys are done before a merge could start
        return minimum(minimum(wanted, keys // MIN_SPLIT_KEYS), DENSE_MERGE_SPLITS[-1])
    return None


def scores_tile(q: torch.Tensor, rows: int) -> Tile:
    if is_hopper(q.device) and q.element_size() == 2 and 64 < q.shape[3] <= 128 and rows > 64:
        return HOPPER_SCORES_TILE
    return _dense_tile(q, rows, 0, 0)


def scores_split_keys(row_tiles: int, k_len: int, tile: Tile, device: torch.device) -> int:
    """The keys for one program: few enough to give each multiprocessor `SCORES_WAVES` programs."""
    key_tiles = ceil_div(row_tiles * k_len + 1, SCORES_WAVES * multiprocessors(device) * tile.keys)
    return minimum(key_tiles * tile.keys, MAX_SCORES_SPLIT_KEYS)


# The `softmax` and `weighted_sum` stages.

# A row that fits one of these is read once. Few sizes, so that a growing context compiles few kernels.
ONE_PASS_TILES = (Tile(8, 512, 4, 1), Tile(1, 2048, 4, 1), Tile(1, 8192, 16, 1))
LONG_ROW_TILE = Tile(1, 4096, 8, 1)

SUM_TILES = (Tile(128, 64, 4, 3), Tile(64, 32, 4, 2))
MIXED_SUM_TILES = (Tile(64, 64, 4, 3), Tile(64, 32, 4, 2))
FEW_ROWS_SUM_TILES = (Tile(MIN_DOT, 128, 4, 3), Tile(MIN_DOT, 64, 4, 2))
FLOAT32_SUM_TILE, HOPPER_FLOAT32_SUM_TILE = Tile(32, 32, 4, 2), Tile(64, 32, 4, 2)
MAX_SUM_COLUMNS = 128


def softmax_tile(k_len: int) -> tuple[Tile, bool]:
    """A tile, and whether it holds a whole row."""
    return next(((tile, True) for tile in ONE_PASS_TILES if k_len <= tile.keys), (LONG_ROW_TILE, False))


def weighted_sum_tile(probs: torch.Tensor, v: torch.Tensor, rows: int) -> tuple[Tile, int]:
    """A tile, and how many elements of a value it holds."""
    columns, same_dtype = dim_block(v.shape[3], MAX_SUM_COLUMNS), probs.dtype == v.dtype
    if v.dtype == torch.float32:
        return HOPPER_FLOAT32_SUM_TILE if is_hopper(v.device) else FLOAT32_SUM_TILE, columns

    def bytes_needed(tile: Tile) -> int:
        return (tile.num_stages + 1) * tile.keys * (tile.rows + columns) * (v.element_size() if same_dtype else 4)

    tiles = FEW_ROWS_SUM_TILES if rows <= MIN_DOT else SUM_TILES if same_dtype else MIXED_SUM_TILES
    return _first_that_fits(tiles, bytes_needed, v.device), columns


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
