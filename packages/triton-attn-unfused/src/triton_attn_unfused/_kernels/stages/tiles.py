"""The three stages' tiles. Hopper's were measured; the others are the largest that fit."""

import torch

from ..._runtime.gpu import MIN_DOT, multiprocessors
from ..._runtime.sizes import ceil_div, minimum
from ..dense.tiles import dense_tile
from ..tiles import Tile, dim_block, first_that_fits, is_hopper

HOPPER_SCORES_TILE = Tile(128, 64, 8, 4)  # with no values to keep, there is room for it
SCORES_WAVES, MAX_SCORES_SPLIT_KEYS = 8, 2048

# A row that fits one of these is read once. Few sizes, so that a growing context compiles few kernels.
ONE_PASS_TILES = (Tile(8, 512, 4, 1), Tile(1, 2048, 4, 1), Tile(1, 8192, 16, 1))
LONG_ROW_TILE = Tile(1, 4096, 8, 1)

SUM_TILES = (Tile(128, 64, 4, 3), Tile(64, 32, 4, 2))
MIXED_SUM_TILES = (Tile(64, 64, 4, 3), Tile(64, 32, 4, 2))
FEW_ROWS_SUM_TILES = (Tile(MIN_DOT, 128, 4, 3), Tile(MIN_DOT, 64, 4, 2))
FLOAT32_SUM_TILE, HOPPER_FLOAT32_SUM_TILE = Tile(32, 32, 4, 2), Tile(64, 32, 4, 2)
MAX_SUM_COLUMNS = 128


def scores_tile(q: torch.Tensor, rows: int) -> Tile:
    if is_hopper(q.device) and q.element_size() == 2 and 64 < q.shape[3] <= 128 and rows > 64:
        return HOPPER_SCORES_TILE
    return dense_tile(q, rows, 0, 0)


def scores_split_keys(row_tiles: int, k_len: int, tile: Tile, device: torch.device) -> int:
    """The keys for one program: few enough to give each multiprocessor `SCORES_WAVES` programs."""
    key_tiles = ceil_div(row_tiles * k_len + 1, SCORES_WAVES * multiprocessors(device) * tile.keys)
    return minimum(key_tiles * tile.keys, MAX_SCORES_SPLIT_KEYS)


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
    return first_that_fits(tiles, bytes_needed, v.device), columns
