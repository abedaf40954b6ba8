"""The convolution without a pool. As in `causal_conv1d.py`, prefixes that read a state have programs of their own."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .._varlen_conv1d import batched_conv1d_op, varlen_conv1d_op
from .blocks import convolve_block
from .filter import Filter, filter_group, filtered, load_filter
from .prefixes import find_prefix, prefix_inputs, reads
from .tiles import PREFIX_CHANNELS, blocks_in_row, forward_tile
from .tokens import Sequences, sequences_group, states_group, token_ptr, tokens_group


@triton.jit
def _convolve_prefix(sequences, x, initial, conv, out, program, CHANNELS: tl.constexpr):
    sequence, channel, row, start, length = find_prefix(sequences, program, conv.DIM, CHANNELS)
    taps, bias = load_filter(conv, channel)
    for index in runtime_range(tl.minimum(length, conv.HISTORY)):
        position = length * 0 + index
        inputs = prefix_inputs(sequences, x, initial, conv, sequence, channel, row, start, length, position)
        result = tl.where(
            reads(sequences, row, length, position, position), filtered(inputs, (), taps, bias, conv.SILU), 0
        )
        out_ptr = token_ptr(out, row, start + position, channel)
        tl.store(out_ptr, rounded_to(result, out.ptr.dtype.element_ty), mask=channel < conv.DIM)


@triton.jit(do_not_specialize=["prefix_programs", "blocks_in_row"])
def varlen_conv1d_kernel(
    x, sequences, conv, out, initial, prefix_programs, blocks_in_row, PREFIX_CHANNELS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    if initial is None:
        convolve_block(x, out, sequences, conv, program, blocks_in_row, x.ptr.dtype.element_ty, 0, TILE)
    elif program < prefix_programs:
        _convolve_prefix(sequences, x, initial, conv, out, program, PREFIX_CHANNELS)
    else:
        program -= prefix_programs
        convolve_block(x, out, sequences, conv, program, blocks_in_row, x.ptr.dtype.element_ty, conv.HISTORY, TILE)


def _launch(
    x: torch.Tensor, sequences: Sequences, conv: Filter, initial_states: torch.Tensor | None, out: torch.Tensor
) -> Launch:
    tokens, results = (tokens_group(each, packed=x.ndim == 2) for each in (x, out))
    tile = forward_tile(tokens, conv, results)
    blocks, rows = blocks_in_row(sequences, conv, tile), 1 if x.ndim == 2 else x.shape[0]
    prefix_programs = 0 if initial_states is None else sequences.total * ceil_div(conv.DIM, PREFIX_CHANNELS)
    return Launch(
        varlen_conv1d_kernel,
        prefix_programs + rows * blocks * tile.channel_tiles,
        x=tokens,
        sequences=sequences,
        conv=conv,
        out=results,
        initial=states_group(initial_states),
        prefix_programs=prefix_programs,
        blocks_in_row=blocks,
        PREFIX_CHANNELS=PREFIX_CHANNELS,
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


@varlen_conv1d_op.plan
def plan_varlen_conv1d(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    activation: str | None,
    dilation: int,
    out: torch.Tensor,
) -> Launch:
    conv = filter_group(weight, bias, activation, dilation)
    return _launch(x, sequences_group(x, cu_seqlens), conv, initial_states, out)


@batched_conv1d_op.plan
def plan_batched_conv1d(
    x: torch.Tensor,
    seq_idx: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    activation: str | None,
    dilation: int,
    out: torch.Tensor,
) -> Launch:
    conv = filter_group(weight, bias, activation, dilation)
    return _launch(x, sequences_group(x, None, ids=seq_idx), conv, initial_states, out)
