"""Every kernel's tile. They were measured on Hopper, and fit every GPU."""

from typing import NamedTuple

import torch

from .._runtime.gpu import cuda_arch, multiprocessors
from .._runtime.sizes import ceil_div, maximum, minimum, next_power_of_2

NARROW_TILE = 256  # slots, for short rows

LOOKUP_TILE, LOOKUP_WARPS = 1024, 4  # on an H100, 4 positions a thread instead of 8 take 10% longer on pages of 1
WIDE_K = 128
STAGED_WIDTH = 2048  # decode rows up to this wide are read whole, which takes 8 to 16% less time on an H100

COMPACT_TILE = 1024  # on an H200, 2,048 take 15% longer for 16,384 rows
FEW_QUERIES = 512  # which leave the GPU idle, so that one wider step through a row is faster than two
SLOTS_PER_WARP = 256  # half or twice as many take 5 to 16% longer

EXPAND_TILE, EXPAND_WARPS = 2048, 4  # positions: as for `compact`, one step takes a usual row

# For top k. A thread holds up to 32 scores.
SHORT_ROW, LONGEST_ROW = 8192, 32768  # that one program takes
TOPK_REGISTERS = 64  # so that 1,024 threads fit a multiprocessor
TWO_TILE_WAVES = 2  # of rows, past which short ones get a launch of their own. On an H200 that halves their time
SHORT_CHUNK = 16384  # spreads a few long rows over more programs, each of which takes 38% less time on an H200
CHUNKS_PER_PROGRAM = 4  # at most, so that one long row among many short ones is still shared out
WRITTEN_CHOICES = 2048  # at a time


class LookupTile(NamedTuple):
    slots: int
    within_one_query: bool
    staged_width: int  # of the table's row, if it is read whole; else 0


class ExpandTile(NamedTuple):
    groups: int
    members: int  # of each


class TopkTile(NamedTuple):
    size: int
    threads: int
    num_warps: int
    digit_bits: int
    in_ptx: bool
    registers: int | None = None
    shortest: int | None = None  # of the rows that it takes, if two launches share them out by length


def lookup_tile(k: int, table_width: int, is_prefill: bool) -> LookupTile:
    if k < WIDE_K:
        return LookupTile(NARROW_TILE, within_one_query=False, staged_width=0)
    # In prefill, a row is already cached for all but the first of its queries.
    staged = not is_prefill and table_width <= STAGED_WIDTH
    return LookupTile(LOOKUP_TILE, within_one_query=True, staged_width=STAGED_WIDTH if staged else 0)


def compact_tile(queries: int, k: int) -> tuple[int, int]:
    """Slots and warps."""
    slots = NARROW_TILE if k <= NARROW_TILE else 2 * COMPACT_TILE if queries <= FEW_QUERIES else COMPACT_TILE
    return slots, slots // SLOTS_PER_WARP


def expand_tile(group_size: int) -> ExpandTile:
    members = min(next_power_of_2(group_size), NARROW_TILE)
    return ExpandTile(EXPAND_TILE // members, members)


def _topk_tile(size: int, device: torch.device) -> TopkTile:
    threads = size // 32
    if cuda_arch(device):
        digit_bits = (4 * threads).bit_length() - 1  # each thread looks after four bins
        return TopkTile(size, threads, threads // 32, digit_bits, in_ptx=True, registers=TOPK_REGISTERS)
    return TopkTile(size, threads, threads // 64, digit_bits=9, in_ptx=False)  # `tl.histogram` pays for every bin


def row_tiles(queries: int, width: int, may_be_short: bool, device: torch.device) -> list[TopkTile]:
    """One for each launch of the last round."""
    short, long = _topk_tile(SHORT_ROW, device), _topk_tile(LONGEST_ROW, device)
    if width <= SHORT_ROW:
        return [short]
    # Four short tiles fit a multiprocessor, which pays if rows wait for their turn.
    if may_be_short and queries > TWO_TILE_WAVES * multiprocessors(device):
        return [short._replace(shortest=0), long._replace(shortest=SHORT_ROW + 1)]
    return [long]


def chunk_tile(queries: int, width: int, k: int, device: torch.device) -> TopkTile:
    """A round keeps at most a quarter of the scores. Short chunks take twice the scratch, so they are for few rows."""
    is_one_wave = queries * ceil_div(width, SHORT_CHUNK) <= 2 * multiprocessors(device)
    return _topk_tile(SHORT_CHUNK if is_one_wave & (4 * k <= SHORT_CHUNK) else LONGEST_ROW, device)


def programs_per_row(queries: int, chunks: int, tile: TopkTile, device: torch.device) -> int:
    """Rows are often shorter than the scores, and a program that finds no chunk still takes about 1 µs."""
    wave = LONGEST_ROW // tile.size * multiprocessors(device)
    return minimum(chunks, maximum(wave // maximum(queries, 1), ceil_div(chunks, CHUNKS_PER_PROGRAM)))
