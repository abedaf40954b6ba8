"""`out[s, :, step] = x[end - state_len + step]`, or from the initial state where that lies before the sequence.

The gradient moves the same values the other way, so one function does both.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .._last_states import last_states_gradient_op, last_states_op
from .._runtime.device_functions import WORD_OF_SIZE, indices_group, matrix, wait_for_earlier_kernels
from .._runtime.device_requests import request_span
from .._runtime.plan import Fill, Launch, Step, pointer
from .._runtime.sizes import ceil_div
from .tiles import last_states_tile
from .tokens import states_group


@triton.jit
def _move_tile(
    x, cu_seqlens, initial, out, tokens, sequences, state_len, DIM: tl.constexpr, TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    # A tile is some channels of consecutive state columns, which may belong to several sequences.
    CHANNEL_TILES: tl.constexpr = (DIM + TILE.channels - 1) // TILE.channels
    column = (tl.program_id(0) // CHANNEL_TILES).to(tl.int64) * TILE.columns + tl.arange(0, TILE.columns)[:, None]
    channel = (tl.program_id(0) % CHANNEL_TILES).to(tl.int64) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    sequence = column // state_len
    step = column - sequence * state_len
    start, end, in_order = request_span(cu_seqlens, sequence, sequence < sequences, tokens)

    token = step + end - state_len
    x_ptr, from_x = x.ptr + token * x.row_stride + channel * x.column_stride, in_order & (token >= start)
    out_ptr = out.ptr + sequence * out.sequence_stride + step * out.step_stride + channel * out.channel_stride
    exists = (sequence < sequences) & (channel < DIM)
    if BACKWARD:
        state = tl.load(out_ptr, mask=exists)
        tl.store(x_ptr, state, mask=from_x & (channel < DIM))
    else:
        state = tl.load(x_ptr, mask=from_x & (channel < DIM), other=0)
    if initial is not None:
        earlier = sequence * initial.sequence_stride + (step + end - start) * initial.step_stride
        initial_ptr = initial.ptr + earlier + channel * initial.channel_stride
        from_initial = in_order & (token < start) & (channel < DIM)
        if BACKWARD:
            tl.store(initial_ptr, state, mask=from_initial)
        else:
            state |= tl.load(initial_ptr, mask=from_initial, other=0)
    if not BACKWARD:
        tl.store(out_ptr, state, mask=exists)


@triton.jit(do_not_specialize=["tokens", "sequences", "state_len"])
def last_states_kernel(
    x, cu_seqlens, initial, out, tokens, sequences, state_len, DIM: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    _move_tile(x, cu_seqlens, initial, out, tokens, sequences, state_len, DIM, TILE, BACKWARD=False)


@triton.jit(do_not_specialize=["tokens", "sequences", "state_len"])
def last_states_gradient_kernel(
    x, cu_seqlens, initial, out, tokens, sequences, state_len, DIM: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    _move_tile(x, cu_seqlens, initial, out, tokens, sequences, state_len, DIM, TILE, BACKWARD=True)


def _launch(
    kernel: Any, x: torch.Tensor, cu_seqlens: torch.Tensor, initial: torch.Tensor | None, states: torch.Tensor
) -> Launch:
    (sequences, dim, state_len), tile = states.shape, last_states_tile(x)
    word: Any = WORD_OF_SIZE[x.element_size()]
    return Launch(
        kernel,
        ceil_div(sequences * state_len, tile.columns) * ceil_div(dim, tile.channels),
        x=matrix(x, word),
        cu_seqlens=indices_group(cu_seqlens),
        initial=states_group(initial, word),
        out=states_group(states, word),
        tokens=x.shape[0],
        sequences=sequences,
        state_len=state_len,
        DIM=dim,
        TILE=tile,
        num_warps=tile.warps,
    )


@last_states_op.plan
def plan_last_states(
    x: torch.Tensor, cu_seqlens: torch.Tensor, initial_states: torch.Tensor | None, out: torch.Tensor
) -> Launch:
    return _launch(last_states_kernel, x, cu_seqlens, initial_states, out)


@last_states_gradient_op.plan
def plan_last_states_gradient(
    grad: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_states: bool,
    x_grad: torch.Tensor,
    initial_grad: torch.Tensor,
) -> list[Step]:
    initial = initial_grad if has_initial_states else None
    moves = _launch(last_states_gradient_kernel, x_grad, cu_seqlens, initial, grad)
    return [Fill(pointer(x_grad), 0), Fill(pointer(initial_grad), 0), moves]
