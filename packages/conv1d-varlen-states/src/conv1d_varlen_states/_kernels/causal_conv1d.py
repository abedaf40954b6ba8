"""The convolution of sequences that have states in a pool, and their new states.

Only a sequence's first `HISTORY` tokens, its head, depend on the old state. For each tile of channels, one program
computes a head and updates that state, so no program can overwrite a state that another has yet to read. The other
programs take runs of packed tokens, whichever sequences they cross, and leave the heads alone. In calls that are
meant for decode, the head is the whole sequence.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .._pool import causal_conv1d_op
from .._runtime.device_functions import rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .blocks import convolve_block
from .filter import Filter, filter_group, filtered, load_filter
from .packed import as_channels, kept_columns, load_packed, shift_packed
from .pool import Pool, find_update, load_earlier, pool_group, shift_state
from .tiles import blocks_in_row, serving_tiles
from .tokens import Sequences, Tokens, in_dtype, sequences_group, token_ptr, tokens_group
from .windows import Windows, store_window

WHOLE = 2**62  # as the length of a head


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
def advance_state(pool, update, x, conv, first_channel, CHANNELS: tl.constexpr):
    """Update a state, and return what the filter reads from the old one for the sequence's first token."""
    if pool.PACKED:
        old = load_packed(pool, update, update.continued | (pool.KEPT < pool.STATE_LEN), first_channel, CHANNELS)
        shift_packed(pool, update, old, x, first_channel, CHANNELS)
        kept, window = kept_columns(pool, update, old), ()
        for step in tl.static_range(pool.KEPT - conv.HISTORY, pool.KEPT, conv.DILATION):
            window += (as_channels(kept[step], pool.ptr.dtype.element_ty).to(tl.float32),)
    else:
        window = _load_window(pool, update, conv, first_channel + tl.arange(0, CHANNELS), 0)
        shift_state(pool, update, x, first_channel, CHANNELS)
    return window


@triton.jit
def _convolve_head(
    sequences, pool, x, conv, out, windows, window_rows, program, HEAD: tl.constexpr, ZEROS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A sequence's head, and its new state."""
    CHANNEL_TILES: tl.constexpr = (conv.DIM + TILE.channels - 1) // TILE.channels
    sequence = (program // CHANNEL_TILES).to(tl.int64)
    first_channel = (program % CHANNEL_TILES).to(tl.int64) * TILE.channels
    channel = first_channel + tl.arange(0, TILE.channels)
    update = find_update(pool, sequences, sequence)
    taps, bias = load_filter(conv, channel)
    if update.served:
        end = tl.minimum(update.length, HEAD)
        # A pass takes every `DILATION`-th token. The last begins with the update, so `out` may be `x` if it is alone.
        passes = 1 if conv.DILATION == 1 else tl.minimum(end, conv.DILATION)
        for index in runtime_range(passes):
            position = end * 0 + passes - 1 - index
            if conv.DILATION == 1 or position == 0:
                window = advance_state(pool, update, x, conv, first_channel, TILE.channels)
            else:
                window = _load_window(pool, update, conv, channel, position)
            while position < end:
                tokens = ()
                for i in tl.static_range(0, TILE.unroll * conv.DILATION, conv.DILATION):
                    x_ptr = token_ptr(x, update.row, update.start + position + i, channel)
                    tokens += (tl.load(x_ptr, mask=tl.where(position + i < end, channel < conv.DIM, False)),)
                for i in tl.static_range(TILE.unroll):
                    inputs = window + (in_dtype(tokens[i], pool.ptr.dtype.element_ty).to(tl.float32),)
                    result = rounded_to(filtered(inputs, taps, bias, conv.SILU), out.ptr.dtype.element_ty)
                    out_ptr = token_ptr(out, update.row, update.start + position, channel)
                    tl.store(out_ptr, result, mask=tl.where(position < end, channel < conv.DIM, False))
                    store_window(
                        windows, window_rows, sequence, position, first_channel, inputs, position < end, conv.DIM
                    )
                    window = inputs[1:]
                    position += conv.DILATION
    elif ZEROS:
        store_zeros(out, update, channel, conv.DIM)


@triton.jit(do_not_specialize=["run_programs", "blocks_in_row"])
def causal_conv1d_kernel(
    run_programs, sequences, pool, x, conv, out, windows, window_rows, blocks_in_row, HEAD: tl.constexpr,
    ZEROS: tl.constexpr, HEAD_TILE: tl.constexpr, RUN_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    if run_programs is None:
        _convolve_head(sequences, pool, x, conv, out, windows, window_rows, program, HEAD, ZEROS, HEAD_TILE)
    elif program < run_programs:
        convolve_block(x, out, sequences, conv, program, blocks_in_row, pool.ptr.dtype.element_ty, HEAD, RUN_TILE)
    else:
        _convolve_head(sequences, pool, x, conv, out, None, None, program - run_programs, HEAD, ZEROS, HEAD_TILE)


def launch_with_pool(
    sequences: Sequences,
    pool: Pool,
    x: Tokens,
    conv: Filter,
    out: Tokens,
    *,
    whole: bool = False,
    zeros: bool = True,
    windows: Windows | None = None,
    window_rows: Any = None,
) -> Launch:
    """With `whole`, a sequence is all head. Without `zeros`, which needs that, skipped tokens get no result."""
    head_tile, run_tile = serving_tiles(sequences, pool.channel_stride == 1, x, conv, out, whole)
    blocks, rows = blocks_in_row(sequences, conv, run_tile), sequences.total if sequences.cu_seqlens is None else 1
    has_runs = not whole or (zeros and sequences.cu_seqlens is not None)  # then only for tokens in no sequence
    run_programs = rows * blocks * run_tile.channel_tiles if has_runs else 0
    return Launch(
        causal_conv1d_kernel,
        run_programs + sequences.total * ceil_div(conv.DIM, head_tile.channels),
        run_programs=run_programs if has_runs else None,
        sequences=sequences,
        pool=pool,
        x=x,
        conv=conv,
        out=out,
        windows=windows,
        window_rows=window_rows,
        blocks_in_row=blocks,
        HEAD=WHOLE if whole else conv.HISTORY,
        ZEROS=whole and zeros,
        HEAD_TILE=head_tile,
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
        whole=accepted is not None,
    )
