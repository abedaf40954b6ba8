"""Tiles and splits for the streaming dense kernels. Hopper's were measured; the others are the largest that fit."""

import torch

from .._runtime.launch import MIN_DOT, cuda_arch, multiprocessors
from .tiles import Tile, dim_block, first_that_fits, group_size

TILES = (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 1))
FEW_ROWS_TILES = (Tile(MIN_DOT, 64, 4, 3), Tile(MIN_DOT, 32, 4, 2), Tile(MIN_DOT, 32, 4, 1))
FLOAT32_TILES = (Tile(32, 32, 4, 2), Tile(32, 32, 4, 1))
THREE_PROGRAMS, FOUR_PROGRAMS = 168, 128  # the registers with which so many of four warps fit a multiprocessor
# Vectors up to this wide stay on the chip; wider ones are read again for each tile, a piece at a time.
# Wider values are split among programs.
BLOCK_BYTES = 512
PIECE_BYTES = 128
MIN_SHARE = 128
RESIDENT = 2  # programs on a multiprocessor that keep memory busy
MERGE_SPLITS = (16, 256)


def vector_blocks(q: torch.Tensor, v_dim: int) -> tuple[int, int]:
    """How many elements of a key, and of a value, a tile holds."""
    dim, size = q.shape[3], q.element_size()
    # PyTorch sums a lone float32 query's products as a tree. Only short pieces are about as exact.
    whole = BLOCK_BYTES // 2 if size == 4 and q.shape[1] == 1 else BLOCK_BYTES
    block = dim_block(dim, (whole if dim * size <= whole else PIECE_BYTES) // size)
    return block, dim_block(v_dim, BLOCK_BYTES // size)


def _hopper_tile(q: torch.Tensor, rows: int, v_dim: int, mask_bytes: int) -> Tile | None:
    widest, many_rows = max(q.shape[3], v_dim), rows > 64
    if q.dtype == torch.float32:
        if rows <= MIN_DOT:
            return Tile(MIN_DOT, 64 if widest <= 128 else 32, 4, 2)
        return Tile(64, 64, 4, 2) if widest <= 64 else Tile(128, 32, 8, 2) if many_rows else Tile(64, 32, 4, 2)
    if rows <= MIN_DOT or widest > 256:
        return None
    if widest <= 64:
        return Tile(64, 64, 4, 3, THREE_PROGRAMS if mask_bytes else FOUR_PROGRAMS)
    if widest <= 128:
        return Tile(128, 64, 8, 3) if mask_bytes and many_rows else Tile(64, 64, 4, 3)
    return Tile(128, 32, 8, 3) if many_rows else None


def choose_tile(q: torch.Tensor, kv_heads: int, v_dim: int, mask_bytes: int = 0) -> Tile:
    """`mask_bytes` is the size of a mask's element if every tile reads it."""
    (_, q_len, heads, dim), size = q.shape, q.element_size()
    rows, (block, v_block) = q_len * group_size(heads, kv_heads), vector_blocks(q, v_dim)
    if cuda_arch(q.device) == 90 and (tile := _hopper_tile(q, rows, v_dim, mask_bytes)):
        return tile

    def bytes_needed(tile: Tile) -> int:
        stage = tile.keys * ((block + v_block) * size + tile.rows * mask_bytes)
        queries = tile.rows * block * size * (1 if dim <= block else tile.num_stages)
        return tile.num_stages * stage + queries + tile.rows * tile.keys * 4

    tiles = FLOAT32_TILES if size == 4 else FEW_ROWS_TILES if rows <= MIN_DOT else TILES
    return first_that_fits(tiles, bytes_needed, q.device)


def without_64_row_products(tile: Tile, device: torch.device) -> Tile:
    return Tile(32, tile.keys, 4, tile.num_stages) if tile.rows >= 64 and cuda_arch(device) == 90 else tile


def count_splits(programs: int, keys: int, device: torch.device) -> int:
    """Into how many shares to split the keys that each program sees, so that the GPU is full."""
    wanted = RESIDENT * multiprocessors(device) // max(programs, 1)
    splits = min(wanted, keys // MIN_SHARE, MERGE_SPLITS[-1])
    return splits if splits > 1 and keys > 4 * MIN_SHARE else 1  # fewer keys are done before a merge could start
