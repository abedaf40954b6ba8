"""Every kernel's tile. They were measured on Hopper, and fit every GPU."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from .._runtime.sizes import ceil_div, maximum, minimum, power_of_two_above
from .filter import Filter
from .tokens import Sequences, Tokens

if TYPE_CHECKING:
    from .pool import Pool

STATE_TILE_BYTES = 4096
STATE_WARPS = 2  # on an H100, 4 take up to 4% longer for states of 20 MB
PACKED_WARPS = 4
MIN_CHANNELS = 64
MAX_STEPS = 8  # columns of a state in one tile

CONV_CHANNELS = 512  # for a width of up to 4
BUSY_PROGRAMS = 2048  # about what fills a GPU
BACKWARD_PROGRAMS = 8192
INITIAL_CHANNELS = 128
PARTS_TILE = 32, 64  # parts of the filter's gradient, and their columns
MIN_TREE_NODES = 32


class StatesTile(NamedTuple):
    columns: int
    channels: int
    warps: int


class HeadTile(NamedTuple):
    channels: int
    unroll: int  # tokens whose loads are in flight together


class RunTile(NamedTuple):
    """See runs.py."""

    channels: int
    runs: int
    length: int  # of a run
    vector: int  # tokens in one load
    halvings: int  # that make single tokens of a vector
    stores_vectors: bool
    spread: int  # from one channel to the next. Whatever their stride, those that lie `vector` apart are aligned alike
    channel_tiles: int
    warps: int
    registers: int | None
    expects_plain: bool


def state_steps(state_len: int) -> int:
    return min(power_of_two_above(state_len), MAX_STEPS)


def last_states_tile(x: torch.Tensor) -> StatesTile:
    if x.stride(0) == 1 and x.stride(1) != 1:
        return StatesTile(*TUNE["last"])
    elements = STATE_TILE_BYTES // x.element_size()
    channels = min(max(power_of_two_above(x.shape[1]), MIN_CHANNELS), elements)
    return StatesTile(elements // channels, channels, STATE_WARPS)


def update_tile(pool: torch.Tensor, packed: bool) -> tuple[int, int]:
    """Channels and warps."""
    if packed:  # with more than one word of channels each, threads would trade them through shared memory
        return 4 * 32 * PACKED_WARPS, PACKED_WARPS
    _, dim, state_len = pool.shape
    return min(STATE_TILE_BYTES // pool.element_size() // state_steps(state_len), power_of_two_above(dim)), STATE_WARPS


def _channels(conv: Filter, most: int, least: int) -> int:
    """A thread keeps a weight and a token for each tap of each of its channels, so wide filters get fewer."""
    return max(most // power_of_two_above(ceil_div(conv.WIDTH, 4)), least)


TUNE = dict(
    fwd=(512, 16, 4, None),
    fwd_t=(16, 32, 1, 4, None),
    fwd_m=(64, 8, 1, 4, None),
    bwd=(256, 8, 4, None),
    bwd_t=(8, 32, 1, 4, None),
    parts=4096,
    head_unroll=1,
    decode_len=4,
    last=(32, 64, 4),
    whole=None,
    tree=(128, 1),
)


def _along_channels(
    conv: Filter, channels: int, length: int, warps: int, registers: int | None, plain: bool = True
) -> RunTile:
    channels = _channels(conv, channels, 32 * warps)
    return RunTile(channels, 1, length, 1, 0, False, 1, ceil_div(conv.DIM, channels), warps, registers, plain)


def _has_contiguous_tokens(x: Tokens) -> bool:
    return x.token_stride == 1 and x.channel_stride != 1


def _aligned_alike(vector: int, x: Tokens, *others: Tokens) -> bool:
    """Whether vectors of tokens start at the same tokens in all."""
    if any(each.PLANE or each.token_stride != 1 for each in others):
        return False
    alike = True
    for each in (x, *others):
        alike &= (each.ptr.address % 16 == 0) & (each.row_stride % vector == 0)
        alike &= each.channel_stride % vector == x.channel_stride % vector
    return bool(alike)


def _along_tokens(conv: Filter, tune, x: Tokens, grad: Tokens, out: Tokens) -> RunTile:
    vector = 16 // x.ptr.dtype.itemsize
    stores_vectors = conv.DILATION == 1 and _aligned_alike(vector, x, grad, out)
    spread = vector if stores_vectors and x.channel_stride % vector else 1
    channels, runs, vectors, warps, registers = tune if stores_vectors else TUNE["fwd_m"]
    length = vectors * vector
    if not stores_vectors and not (
        conv.DILATION == 1 and _aligned_alike(vector, x, grad) and x.channel_stride % vector == 0
    ):
        vector, length = 1, 4
    channels = _channels(conv, channels, 32 * warps // runs)
    tiles = ceil_div(conv.DIM, channels * spread) * spread
    return RunTile(
        channels, runs, length, vector, vector.bit_length() - 1, stores_vectors, spread, tiles, warps, registers, True
    )


def forward_tile(x: Tokens, conv: Filter, out: Tokens) -> RunTile:
    if _has_contiguous_tokens(x):
        return _along_tokens(conv, TUNE["fwd_t"], x, x, out)
    return _along_channels(conv, *TUNE["fwd"])


def backward_tile(x: Tokens, conv: Filter, grad: Tokens, x_grad: Tokens) -> RunTile:
    if _has_contiguous_tokens(x):
        return _along_tokens(conv, TUNE["bwd_t"], x, grad, x_grad)
    return _along_channels(conv, *TUNE["bwd"])


def serving_tiles(
    sequences: Sequences, pool: "Pool", x: Tokens, conv: Filter, out: Tokens, whole: bool
) -> tuple[HeadTile, RunTile]:
    is_packed = sequences.cu_seqlens is not None
    if not whole and (not is_packed or sequences.tokens > 2 * sequences.total):
        tile = forward_tile(x, conv, out)
        return HeadTile(_channels(conv, 128 * tile.warps, 32 * tile.warps), TUNE["head_unroll"]), tile
    # On an H200, 16-byte loads take 17% off decode for 256 sequences, and add 8% for 8.
    is_busy = pool.channel_stride == 1 and sequences.total * conv.DIM >= BUSY_PROGRAMS * CONV_CHANNELS // 2
    warps = 2 if is_busy else 4
    channels = _channels(conv, CONV_CHANNELS, 32 * warps)
    unroll = 1
    if TUNE["whole"]:
        channels, warps, unroll = TUNE["whole"]
    return HeadTile(channels, unroll), _along_channels(conv, channels, TUNE["decode_len"], warps, None, plain=False)


def tree_tile(conv: Filter) -> tuple[int, int]:
    """Channels and warps."""
    return TUNE["tree"]


def blocks_in_row(sequences: Sequences, conv: Filter, tile: RunTile) -> int:
    """How many blocks of `tile.runs` runs cover a row."""
    tokens = sequences.tokens + (tile.spread - 1)
    period = tile.length * conv.DILATION
    return ceil_div(tokens // period * conv.DILATION + minimum(tokens % period, conv.DILATION), tile.runs)


def blocks_in_part(blocks: int, tile: RunTile) -> int:
    """The blocks that one program of the backward pass takes. It depends on no GPU, so nor do the sums."""
    return maximum(ceil_div(blocks * tile.channel_tiles, min(TUNE["parts"], BACKWARD_PROGRAMS)), 1)
