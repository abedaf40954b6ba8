"""Every kernel's tile. They were measured on Hopper, and fit every GPU."""

from typing import NamedTuple

import torch

from .._runtime.sizes import ceil_div, minimum, next_power_of_2
from .filter import Filter
from .tokens import Sequences, Tokens


class StatesTile(NamedTuple):
    columns: int
    channels: int
    warps: int


class PrefixTile(NamedTuple):
    channels: int
    warps: int
    unroll: int  # tokens whose loads are in flight together


class Block(NamedTuple):
    """The shape of a block of runs, for a filter of up to four taps. See runs.py."""

    channels: int
    runs: int
    loads: int  # for a run
    warps: int
    registers: int | None = None


class RunTile(NamedTuple):
    """A `Block` as it is fitted to a call."""

    channels: int
    runs: int
    length: int  # of a run
    gap: int  # the most tokens from the start of its first run to that of its last
    vector: int  # tokens in one load
    halvings: int  # that make single tokens of a vector
    stores_vectors: bool
    spread: int  # from one channel to the next. Whatever their stride, those that lie `vector` apart are aligned alike
    channel_tiles: int
    warps: int
    registers: int | None
    expects_plain: bool


STATE_TILE_BYTES = 4096
STATE_WARPS = 2  # on an H100, 4 take up to 4% longer for states of 20 MB
STATES_ALONG_TOKENS = StatesTile(32, 64, 4)
WORDS_WARPS = 4
MIN_CHANNELS = 64
MAX_STEPS = 8  # columns of a state in one tile

MAX_TUNED_WIDTH = 8  # wider filters get less code, which would otherwise take minutes to compile
FORWARD = Block(512, 1, 8, 4)
FORWARD_ALONG_TOKENS = Block(16, 8, 1, 1, 72)
BACKWARD = Block(128, 1, 8, 1, 128)
BACKWARD_ALONG_TOKENS = Block(8, 8, 1, 1, 128)
TRANSPOSING = Block(32, 16, 1, 4)  # for a result that is not laid out like `x`
UNALIGNED = Block(16, 32, 4, 4)
DECODE_LOADS = 2
BUSY_DECODE_LOADS = 8  # on an H200, these longer runs take 8% off decode for 256 sequences, and add 19% for 8

PREFILL_UNROLL = 3
DECODE = PrefixTile(512, 4, 1)
BUSY_DECODE = PrefixTile(512, 2, 1)  # on an H200, 16-byte loads take 17% off decode for 256 sequences, and add 8% for 8
BUSY_CHANNELS = 2**19  # over all sequences
DRAFTS_UNROLL = 4
GAP_TOKENS = 16
TREE_CHANNELS, TREE_WARPS = 256, 2
MIN_TREE_NODES = 32
PREFIX_CHANNELS = 128

BACKWARD_PROGRAMS = 2112  # more would write more parts of the filter's gradient
PARTS_TILE = 32, 64  # those parts, and their columns


def state_steps(state_len: int) -> int:
    return min(next_power_of_2(state_len), MAX_STEPS)


def last_states_tile(x: torch.Tensor) -> StatesTile:
    if x.stride(0) == 1 and x.stride(1) != 1:
        return STATES_ALONG_TOKENS
    elements = STATE_TILE_BYTES // x.element_size()
    channels = min(max(next_power_of_2(x.shape[1]), MIN_CHANNELS), elements)
    return StatesTile(elements // channels, channels, STATE_WARPS)


def update_tile(pool: torch.Tensor, in_words: bool) -> tuple[int, int]:
    """Channels and warps."""
    if in_words:  # with more than one word of channels each, threads would trade them through shared memory
        return 4 * 32 * WORDS_WARPS, WORDS_WARPS
    _, dim, state_len = pool.shape
    return min(STATE_TILE_BYTES // pool.element_size() // state_steps(state_len), next_power_of_2(dim)), STATE_WARPS


def _narrowed(conv: Filter, channels: int, threads: int) -> int:
    """A thread keeps a weight and a token for each tap of each of its channels, so wide filters get fewer."""
    return max(channels // next_power_of_2(ceil_div(conv.WIDTH, 4)), threads)


def _fitted(block: Block, conv: Filter, vector: int = 1, stores_vectors: bool = False, spread: int = 1) -> RunTile:
    channels = _narrowed(conv, block.channels, 32 * block.warps // block.runs)
    length = block.loads * vector if conv.WIDTH <= MAX_TUNED_WIDTH else 4
    return RunTile(
        channels=channels,
        runs=block.runs,
        length=length,
        gap=0 if block.runs == 1 else (block.runs - 1 + conv.DILATION - 1) * length,
        vector=vector,
        halvings=vector.bit_length() - 1,
        stores_vectors=stores_vectors,
        spread=spread,
        channel_tiles=ceil_div(conv.DIM, channels * spread) * spread,
        warps=block.warps,
        registers=block.registers if conv.WIDTH <= 4 else None,
        expects_plain=conv.WIDTH <= MAX_TUNED_WIDTH,
    )


def _aligned_alike(vector: int, x: Tokens, other: Tokens) -> bool:
    """Whether 16-byte vectors of tokens start at the same tokens in both."""
    if other.PLANE or other.token_stride != 1:
        return False
    alike = other.channel_stride % vector == x.channel_stride % vector
    for each in (x, other):
        alike &= (each.ptr.address % 16 == 0) & (each.row_stride % vector == 0)
    return bool(alike)


def _run_tile(
    along_channels: Block, along_tokens: Block, conv: Filter, x: Tokens, grad: Tokens, out: Tokens
) -> RunTile:
    if not (x.token_stride == 1 and x.channel_stride != 1):
        return _fitted(along_channels, conv)
    vector = 16 // x.ptr.dtype.itemsize
    if conv.DILATION == 1 and conv.WIDTH <= MAX_TUNED_WIDTH and _aligned_alike(vector, x, grad):
        spread = vector if x.channel_stride % vector else 1
        if _aligned_alike(vector, x, out):
            return _fitted(along_tokens, conv, vector, True, spread)
        if spread == 1:
            return _fitted(TRANSPOSING, conv, vector)
    return _fitted(UNALIGNED, conv)


def forward_tile(x: Tokens, conv: Filter, out: Tokens) -> RunTile:
    return _run_tile(FORWARD, FORWARD_ALONG_TOKENS, conv, x, x, out)


def backward_tile(x: Tokens, conv: Filter, grad: Tokens, x_grad: Tokens) -> RunTile:
    return _run_tile(BACKWARD, BACKWARD_ALONG_TOKENS, conv, x, grad, x_grad)


def serving_tiles(
    sequences: Sequences, has_wide_loads: bool, x: Tokens, conv: Filter, out: Tokens, longest: int | None
) -> tuple[PrefixTile, RunTile]:
    """`has_wide_loads` says that the pool's channels are contiguous. With `longest`, a sequence is all prefix."""
    whole = longest is not None
    if not whole and (sequences.cu_seqlens is None or sequences.tokens > 2 * sequences.total):
        runs = forward_tile(x, conv, out)
        prefix = PrefixTile(4 * 32 * runs.warps, runs.warps, PREFILL_UNROLL if conv.WIDTH <= 4 else 1)
    else:
        is_busy = sequences.total * conv.DIM >= BUSY_CHANNELS
        prefix = BUSY_DECODE if has_wide_loads and is_busy else DECODE
        loads = BUSY_DECODE_LOADS if not whole and is_busy else DECODE_LOADS
        if longest is not None and conv.WIDTH <= MAX_TUNED_WIDTH and longest > 1:
            prefix = prefix._replace(unroll=DRAFTS_UNROLL)
        runs = _fitted(Block(prefix.channels, 1, loads, prefix.warps), conv)._replace(expects_plain=False)
    return prefix._replace(channels=_narrowed(conv, prefix.channels, 32 * prefix.warps)), runs


def tree_tile(conv: Filter) -> tuple[int, int]:
    """Channels and warps."""
    return _narrowed(conv, TREE_CHANNELS, 32 * TREE_WARPS), TREE_WARPS


def blocks_in_row(sequences: Sequences, conv: Filter, tile: RunTile) -> int:
    """How many blocks cover a row, given that their runs may start early."""
    tokens, period = sequences.tokens + (tile.spread - 1), tile.length * conv.DILATION
    return ceil_div(tokens // period * conv.DILATION + minimum(tokens % period, conv.DILATION), tile.runs)


def count_parts(blocks: int, tile: RunTile) -> int:
    """The programs of the backward pass for a tile of channels.

    The count does not depend on the GPU, so every GPU adds the partial sums in the same order.
    """
    return minimum(blocks, max(BACKWARD_PROGRAMS // max(tile.channel_tiles, 1), 1))
