"""Every kernel's tile. They were measured on Hopper, and fit every GPU."""

from typing import NamedTuple

import torch

from .._runtime.gpu import MIN_DOT, multiprocessors
from .._runtime.sizes import ceil_div, maximum, minimum, power_of_two_above

NUM_WARPS = 4

# Elements in a tile of keys.
STORE_TILE = 2048  # on an H100, 4,096 take 13% longer for 64 tokens and no less for many
GATHER_TILE = 16384  # on an H100, 8,192 take 7% longer for 131,072 tokens
QUANTIZE_TILE = 2048  # on an H200, 4,096 take 5% longer for 16,384 keys, and 1,024 take 9% longer for 262,144
MAX_TOKENS = MAX_COLUMNS = 512

# For `scores`. Several times the programs that the GPU holds, so that requests of unequal length even out.
PROGRAMS_PER_MULTIPROCESSOR = 16
MIN_SPLIT_KEYS = 256  # fewer are not worth loading the queries for
MAX_QUERIES, MAX_QUERY_BYTES, MAX_QUERY_HEADS = 4, 32768, 256  # that one program holds
SCORED_KEYS = 64
# They are shared between the table's entries and the keys that they lead to. Wider keys leave room for fewer.
STAGES, WIDE_KEY_STAGES = 5, 2
FILL_TILE = 1024
SCHEDULED_TILES = 128
TUNE: dict = {}


class KeyTile(NamedTuple):
    tokens: int
    columns: int


class ScoresTile(NamedTuple):
    queries: int
    heads: int  # for each query, with padding
    dim: int  # likewise
    keys: int
    stages: int
    columns: int
    overlap: bool
    least: int


def key_tile(head_dim: int, elements: int) -> KeyTile:
    columns = min(power_of_two_above(head_dim), MAX_COLUMNS)
    return KeyTile(min(elements // columns, MAX_TOKENS), columns)


def scores_tile(q: torch.Tensor, requests: int, operand_bytes: int) -> tuple[ScoresTile, int]:
    """A tile, and how many neighbouring queries a program takes: those of one request, if they fit."""
    queries, heads, head_dim = q.shape
    heads, dim = max(power_of_two_above(heads), MIN_DOT), max(power_of_two_above(head_dim), 2 * MIN_DOT)
    most = min(min(MAX_QUERY_BYTES // dim // operand_bytes, MAX_QUERY_HEADS) // heads, MAX_QUERIES)
    per_program = maximum(minimum(ceil_div(queries, maximum(requests, 1)), most), 1)
    stages = STAGES if dim <= 128 else WIDE_KEY_STAGES
    per_program = minimum(per_program, TUNE.get("queries", 4))
    n = power_of_two_above(per_program)
    columns = minimum(n * heads, TUNE.get("columns", 128))
    tile = ScoresTile(n, heads, dim, SCORED_KEYS, TUNE.get("stages", stages), columns, TUNE.get("overlap", False), TUNE.get("least", 256))
    return tile, per_program


def scores_grid(tiles: int, tile: ScoresTile, max_len: int, device: torch.device) -> tuple[int, int, int]:
    """How many groups of tiles, and the tiles and programs of each."""
    groups = ceil_div(tiles, SCHEDULED_TILES)
    per_group = ceil_div(tiles, maximum(groups, 1))
    resident = TUNE.get("resident", 4) * multiprocessors(device)
    programs = ceil_div(tiles * TUNE.get("splits", 6), resident) * resident // maximum(groups, 1)
    return groups, per_group, minimum(programs, per_group * ceil_div(max_len, tile.least))
