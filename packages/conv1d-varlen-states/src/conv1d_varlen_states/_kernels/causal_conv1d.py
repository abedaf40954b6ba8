"""The convolution of sequences that have states in a pool, and their new states.

Only a sequence's first `HISTORY` tokens, its prefix, depend on the old state. For each tile of channels, one program
computes a prefix and updates that state, so no program can overwrite a state that another has yet to read. The other
programs take runs of packed tokens, whichever sequences they cross, and leave the prefixes alone. In calls that are
meant for decode, the prefix is the whole sequence.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .._pool import causal_conv1d_op
from .._runtime.device_functions import rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.device_requests import find_owner
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .blocks import convolve_block
from .filter import Filter, filter_group, filtered, load_filter
from .pool import Pool, find_update, load_earlier, pool_group, shift_state
from .tiles import GAP_TOKENS, blocks_in_row, serving_tiles
from .tokens import Sequences, Tokens, in_dtype, sequence_and_first_channel, sequences_group, token_ptr, tokens_group
from .windows import Windows, store_window
from .words import as_channels, kept_columns, load_words, shift_words

_GAP_TOKENS = tl.constexpr(GAP_TOKENS)


@triton.jit
def store_zeros(out, update, channel, DIM: tl.constexpr):
    for position in runtime_range(update.length):
        tl.store(token_ptr(out, update.row, update.start + position, channel), 0, mask=channel < DIM)


@triton.jit
def _load_window(pool, update, conv, channel, position):
    """What the filter reads from the state for one of a sequence's first `DILATION` tokens."""
    window = ()
    for back in tl.static_range(conv.HISTORY, 0, -conv.DILATION):
        window += (load_earlier(pool, update, channel, position - back),)
    return window


@triton.jit
def _load_tokens(x, update, conv, channel, position, end, COUNT: tl.constexpr):
    tokens = ()
    for i in tl.static_range(0, COUNT * conv.DILATION, conv.DILATION):
        x_ptr = token_ptr(x, update.row, update.start + position + i, channel)
        tokens += (tl.load(x_ptr, mask=tl.where(position + i < end, channel < conv.DIM, False)),)
    return tokens


@triton.jit
def advance_state(pool, update, x, conv, first_channel, CHANNELS: tl.constexpr):
    """Update a state, and return what the filter reads from the old one for the sequence's first token."""
    if pool.IN_WORDS:
        old = load_words(pool, update, update.continued | (pool.KEPT < pool.STATE_LEN), first_channel, CHANNELS)
        shift_words(pool, update, old, x, first_channel, CHANNELS)
        kept, window = kept_columns(pool, update, old), ()
        for step in tl.static_range(pool.KEPT - conv.HISTORY, pool.KEPT, conv.DILATION):
            window += (as_channels(kept[step], pool.ptr.dtype.element_ty).to(tl.float32),)
    else:
        window = _load_window(pool, update, conv, first_channel + tl.arange(0, CHANNELS), 0)
        shift_state(pool, update, x, first_channel, CHANNELS)
    return window


@triton.jit
def _convolve_prefix(
    sequences, pool, x, conv, out, windows, window_rows, program, WHOLE: tl.constexpr, ZEROS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A sequence's prefix, and its new state."""
    sequence, first_channel = sequence_and_first_channel(program, conv.DIM, TILE.channels)
    channel = first_channel + tl.arange(0, TILE.channels)
    update = find_update(pool, sequences, sequence)
    taps, bias = load_filter(conv, channel)
    if update.served:
        end = update.length if WHOLE else tl.minimum(update.length, conv.HISTORY)
        # A pass takes every `DILATION`-th token. The last pass updates the state before it writes any result.
        # So with a dilation of 1, which has one pass, `out` may be `x`.
        passes = 1 if conv.DILATION == 1 else tl.minimum(update.length, conv.DILATION)
        for index in runtime_range(passes):
            position = end * 0 + passes - 1 - index
            tokens = _load_tokens(x, update, conv, channel, position, end, TILE.unroll)
            if conv.DILATION == 1 or position == 0:
                window = advance_state(pool, update, x, conv, first_channel, TILE.channels)
            else:
                window = _load_window(pool, update, conv, channel, position)
            while position < end:
                for i in tl.static_range(TILE.unroll):
                    inputs = window + (in_dtype(tokens[i], pool.ptr.dtype.element_ty).to(tl.float32),)
                    result = rounded_to(filtered(inputs, (), taps, bias, conv.SILU), out.ptr.dtype.element_ty)
                    out_ptr = token_ptr(out, update.row, update.start + position, channel)
                    tl.store(out_ptr, result, mask=tl.where(position < end, channel < conv.DIM, False))
                    store_window(
                        windows, window_rows, sequence, position, first_channel, inputs, position < end, conv.DIM
                    )
                    window = inputs[1:]
                    position += conv.DILATION
                tokens = _load_tokens(x, update, conv, channel, position, end, TILE.unroll)
    elif ZEROS:
        store_zeros(out, update, channel, conv.DIM)


@triton.jit
def _zero_gaps(sequences, out, program, DIM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr):
    """Give zeros to those of some packed tokens that are in no sequence."""
    token = program.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    in_gap = ~find_owner(sequences.cu_seqlens, sequences.total, token, sequences.tokens)[2] & (token < sequences.tokens)
    for tile in runtime_range(tl.max(in_gap.to(tl.int32)) * tl.cdiv(DIM, CHANNELS)):
        channel = tl.arange(0, CHANNELS).to(tl.int64)[None, :] + tile * CHANNELS
        tl.store(token_ptr(out, 0, token, channel), 0, mask=in_gap & (channel < DIM))


@triton.jit(do_not_specialize=["prefix_programs", "blocks_in_row"])
def causal_conv1d_kernel(
    prefix_programs, sequences, pool, x, conv, out, windows, window_rows, blocks_in_row, WHOLE: tl.constexpr,
    ZEROS: tl.constexpr, PREFIX_TILE: tl.constexpr, RUN_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0) - prefix_programs
    if program < 0:  # prefixes take longest, so they start first
        _convolve_prefix(
            sequences, pool, x, conv, out, windows, window_rows, tl.program_id(0), WHOLE, ZEROS, PREFIX_TILE
        )
    elif not WHOLE:
        convolve_block(
            x, out, sequences, conv, program, blocks_in_row, pool.ptr.dtype.element_ty, conv.HISTORY, RUN_TILE
        )
    elif ZEROS and sequences.cu_seqlens is not None:
        _zero_gaps(sequences, out, program, conv.DIM, _GAP_TOKENS, PREFIX_TILE.channels // 4)


def launch_with_pool(
    sequences: Sequences,
    pool: Pool,
    x: Tokens,
    conv: Filter,
    out: Tokens,
    *,
    longest: int | None = None,
    zeros: bool = True,
    windows: Windows | None = None,
    window_rows: Any = None,
) -> Launch:
    """`longest`, the most tokens that a sequence has, selects decode: one program takes a whole sequence.

    There, with `zeros=False`, a skipped sequence's output is left unwritten.
    """
    prefix_tile, run_tile = serving_tiles(sequences, pool.channel_stride == 1, x, conv, out, longest)
    prefix_programs = sequences.total * ceil_div(conv.DIM, prefix_tile.channels)
    is_packed = sequences.cu_seqlens is not None
    if longest is None:
        blocks = blocks_in_row(sequences, conv, run_tile)
        others = (1 if is_packed else sequences.total) * blocks * run_tile.channel_tiles
    else:
        blocks, others = 0, ceil_div(sequences.tokens, GAP_TOKENS) if zeros and is_packed else 0
    return Launch(
        causal_conv1d_kernel,
        prefix_programs + others,
        prefix_programs=prefix_programs,
        sequences=sequences,
        pool=pool,
        x=x,
        conv=conv,
        out=out,
        windows=windows,
        window_rows=window_rows,
        blocks_in_row=blocks,
        WHOLE=longest is not None,
        ZEROS=longest is not None and zeros,
        PREFIX_TILE=prefix_tile,
        RUN_TILE=run_tile,
        num_warps=run_tile.warps,
        maxnreg=run_tile.registers,
    )


@causal_conv1d_op.plan
def plan_causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None,
    accepted: torch.Tensor | None,
    activation: str | None,
    dilation: int,
    skip_slot: int | None,
    out: torch.Tensor,
) -> Launch:
    tokens, conv = tokens_group(x, packed=True), filter_group(weight, bias, activation, dilation)
    kept = None if accepted is None else conv.HISTORY
    return launch_with_pool(
        sequences_group(x, cu_seqlens, pool=pool, slots=slots, skip_slot=skip_slot),
        pool_group(pool, tokens, has_initial_state, kept=kept, source_slots=source_slots, accepted=accepted),
        tokens,
        conv,
        tokens_group(out, packed=True),
        longest=None if accepted is None else pool.shape[2] - conv.HISTORY + 1,
    )
