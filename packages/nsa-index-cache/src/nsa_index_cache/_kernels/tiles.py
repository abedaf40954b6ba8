"""Every kernel's tile. They were measured on Hopper, and fit every GPU."""

from typing import NamedTuple

import torch

from .._runtime.gpu import MIN_DOT, multiprocessors
from .._runtime.sizes import ceil_div, fixed, maximum, minimum, next_power_of_2, where

NUM_WARPS = 4

# Elements in a tile of keys.
STORE_TILE = 2048  # on an H100, 4,096 take 13% longer for 64 tokens and no less for many
GATHER_TILE = 16384  # on an H100, 8,192 take 7% longer for 131,072 tokens
QUANTIZE_TILE = 2048  # on an H200, 4,096 take 5% longer for 16,384 keys, and 1,024 take 9% longer for 262,144
MAX_TOKENS = MAX_COLUMNS = 512

# For `scores` and `packed_scores`.
SCORED_KEYS, FILL_TILE = 64, 1024
MIN_SPLIT_KEYS = 128  # fewer are not worth loading the queries for
MAX_QUERIES, MAX_QUERY_BYTES, MAX_QUERY_HEADS = 4, 32768, 256  # that one program holds
SCHEDULED_TILES = 128  # of queries, that share out their programs
MAX_MEAN_SPLITS = 4  # programs for each tile of queries, on average; the schedule gives more of them to long requests
KEYS_PER_SPLIT = 8192  # shorter rows get fewer, since each program loads its queries anew
EVEN_SPLIT_KEYS = 256  # if even shares are this short, reading all the lengths costs more than uneven ones could save
# The portable kernel shares its stages between the table's entries and the keys. Wider keys leave room for fewer.
STAGES, UNPAGED_STAGES, WIDE_KEY_STAGES = 5, 3, 2
PROGRAMS_PER_MULTIPROCESSOR = 12  # of that kernel: a multiple of however many fit
# Hopper's kernel, by the heads of all a tile's queries: the programs whose registers fit a multiprocessor, and their
# stages. On an H200, one stage more takes 2 to 4% longer for one or two queries, and one fewer 4% longer for one.
HOPPER_RESIDENT_AND_STAGES = {64: (5, 3), 128: (4, 3), 256: (2, 4)}
HOPPER_DIM, HOPPER_COLUMNS = 128, 128


class KeyTile(NamedTuple):
    tokens: int
    columns: int


class ScoresTile(NamedTuple):
    queries: int
    heads: int  # for each query, with padding
    dim: int  # likewise
    keys: int
    stages: int
    resident: int  # programs for each multiprocessor, in a wave
    columns: int | None = None  # of one wgmma, in Hopper's kernel
    registers: int | None = None


def key_tile(head_dim: int, elements: int) -> KeyTile:
    columns = min(next_power_of_2(head_dim), MAX_COLUMNS)
    return KeyTile(min(elements // columns, MAX_TOKENS), columns)


def scores_tile(q: torch.Tensor, per_request: int, operand_bytes: int, paged: bool) -> tuple[ScoresTile, int]:
    """A tile, and how many neighbouring queries a program takes: those of one request, if they fit."""
    _, heads, head_dim = q.shape
    heads, dim = max(next_power_of_2(heads), MIN_DOT), max(next_power_of_2(head_dim), 2 * MIN_DOT)
    most = min(min(MAX_QUERY_BYTES // dim // operand_bytes, MAX_QUERY_HEADS) // heads, MAX_QUERIES)
    per_tile = maximum(minimum(per_request, most), 1)
    stages = WIDE_KEY_STAGES if dim > 128 else STAGES if paged else UNPAGED_STAGES
    tile = ScoresTile(fixed(next_power_of_2(per_tile)), heads, dim, SCORED_KEYS, stages, PROGRAMS_PER_MULTIPROCESSOR)
    return tile, per_tile


def for_hopper(tile: ScoresTile) -> ScoresTile:
    heads = tile.queries * tile.heads
    resident, stages = HOPPER_RESIDENT_AND_STAGES[max(heads, min(HOPPER_RESIDENT_AND_STAGES))]
    registers = min(512 // resident // 8 * 8, 255)
    return tile._replace(stages=stages, resident=resident, columns=min(heads, HOPPER_COLUMNS), registers=registers)


def scores_grid(tiles: int, tile: ScoresTile, max_len: int, device: torch.device) -> tuple[int, int, int]:
    """How many groups of tiles of queries, and the tiles and the programs of each. The programs come in whole waves."""
    wave = tile.resident * multiprocessors(device)
    groups = where(tiles * max_len <= wave * EVEN_SPLIT_KEYS, tiles, ceil_div(tiles, SCHEDULED_TILES))
    splits = minimum(ceil_div(max_len, KEYS_PER_SPLIT), MAX_MEAN_SPLITS)
    per_group, programs = ceil_div(tiles, maximum(groups, 1)), ceil_div(tiles * splits, wave) * wave
    return groups, per_group, minimum(programs // maximum(groups, 1), per_group * ceil_div(max_len, MIN_SPLIT_KEYS))
