"""`out[s, :, step] = x[end - state_len + step]`, or from the initial state where that lies before the sequence."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import request_span, wait_for_earlier_kernels
from .._runtime.launch import WORD_OF_SIZE, Launch, ceil_div, power_of_two_above, strides_of

TILE_BYTES = 4096
NUM_WARPS = 2  # on an H100, 4 take up to 4% longer for states of 20 MB
MIN_CHANNELS = 64


@triton.jit(do_not_specialize=["tokens", "sequences", "state_len"])
def last_states_kernel(
    x_ptr, cu_seqlens_ptr, initial_ptr, out_ptr, tokens, sequences, state_len, x_strides, cu_seqlens_stride,
    initial_strides, out_strides, DIM: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    # A tile is CHANNELS channels of COLUMNS consecutive state columns, which may belong to several sequences.
    CHANNEL_TILES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    column = (tl.program_id(0) // CHANNEL_TILES).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    channel = (tl.program_id(0) % CHANNEL_TILES).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    sequence = column // state_len
    step = column - sequence * state_len
    start, end, in_order = request_span(cu_seqlens_ptr, cu_seqlens_stride, sequence, sequence < sequences, tokens)

    token = step + end - state_len
    from_x = in_order & (token >= start)
    state = tl.load(x_ptr + token * x_strides[0] + channel * x_strides[1], mask=from_x & (channel < DIM), other=0)
    if initial_ptr is not None:
        earlier = sequence * initial_strides[0] + (step + end - start) * initial_strides[2]
        from_initial = in_order & (token < start) & (channel < DIM)
        state |= tl.load(initial_ptr + earlier + channel * initial_strides[1], mask=from_initial, other=0)
    target = sequence * out_strides[0] + step * out_strides[2] + channel * out_strides[1]
    tl.store(out_ptr + target, state, mask=(sequence < sequences) & (channel < DIM))


def plan_last_states(
    x: torch.Tensor, cu_seqlens: torch.Tensor, initial_states: torch.Tensor | None, state_len: int, out: torch.Tensor
) -> Launch:
    sequences, dim, _ = out.shape
    tile = TILE_BYTES // x.element_size()
    channels = min(max(power_of_two_above(dim), MIN_CHANNELS), tile)
    word = WORD_OF_SIZE[x.element_size()]
    return Launch(
        last_states_kernel,
        ceil_div(sequences * state_len, tile // channels) * ceil_div(dim, channels),
        view_as={"x_ptr": word, "initial_ptr": word, "out_ptr": word},
        tokens=len(x),
        sequences=sequences,
        state_len=state_len,
        x_strides=x.stride(),
        cu_seqlens_stride=cu_seqlens.stride(0),
        initial_strides=strides_of(initial_states, 3),
        out_strides=out.stride(),
        DIM=dim,
        COLUMNS=tile // channels,
        CHANNELS=channels,
        num_warps=NUM_WARPS,
    )
