"""The gradients of the convolution without a pool, in one pass over `x` and the result's gradient.

The activation's input is computed again. Each program sums its share of the filter's gradient into a part of its own,
and a second kernel adds the parts in a fixed order, so that every run gives the same bits.
"""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.plan import Launch, scratch
from .._runtime.sizes import ceil_div
from .._varlen_conv1d import conv1d_gradient_op
from .filter import filter_group, load_filter, sum_gradient
from .prefixes import find_prefix, prefix_inputs, reads
from .runs import cuts_a_vector, find_channels, find_runs, is_plain, load_runs, load_vectors, split_program, store_runs
from .tap_masks import find_tap_masks, has_bit, if_tap_reads, taps_that_read
from .tiles import PARTS_TILE, PREFIX_CHANNELS, backward_tile, blocks_in_row, count_parts
from .tokens import as_float32, follow_span, no_span, sequences_group, states_group, token_ptr, tokens_group


@triton.jit
def _zero_sums(shape, WIDTH: tl.constexpr):
    """One for each tap, and one for the bias."""
    sums = ()
    for _ in tl.static_range(WIDTH + 1):
        sums += (tl.zeros(shape, tl.float32),)
    return sums


@triton.jit
def _added(sums, inputs, tap_reads, grad):
    added = ()
    for k in tl.static_range(len(inputs)):
        total = tl.fma(inputs[k], grad, sums[k])
        added += (tl.where(tap_reads[k], total, sums[k]) if len(tap_reads) > 0 else total,)
    return added + (sums[len(inputs)] + grad,)


@triton.jit
def _store_part(parts_ptr, part, channel, total, conv, INDEX: tl.constexpr):
    tl.store(parts_ptr + (part * (conv.WIDTH + 1) + INDEX) * conv.DIM + channel, total, mask=channel < conv.DIM)


@triton.jit
def _block_gradients(
    sums, grad, grad_vectors, x, x_vectors, x_grad, row_len, conv, taps, bias, row, start, channel, stored, tap_masks,
    TILE: tl.constexpr,
):  # fmt: skip
    """Store the gradients of a block's tokens, and return the filter's `sums` with its share added."""
    END: tl.constexpr = TILE.length + conv.WIDTH - 1
    tokens = load_runs(x, x_vectors, row, start, row_len, channel, conv, 1 - conv.WIDTH, END, stored is None, TILE)
    grads = load_runs(grad, grad_vectors, row, start, row_len, channel, conv, 0, END, stored is None, TILE)
    tokens, grads = as_float32(tokens, x.ptr.dtype.element_ty), as_float32(grads, grad.ptr.dtype.element_ty)
    sum_grads, x_grads = (), ()
    for i in tl.static_range(len(grads)):
        inputs, tap_reads = tokens[i : i + conv.WIDTH], taps_that_read(tap_masks, i)
        sum_grad = sum_gradient(grads[i], inputs, tap_reads[:-1], taps, bias, conv.SILU)
        sum_grads += (if_tap_reads(sum_grad, tap_masks, conv.WIDTH - 1, i),)
        if i < TILE.length:
            sums = _added(sums, inputs, tap_reads, sum_grads[i])
    for i in tl.static_range(TILE.length):
        total = taps[conv.WIDTH - 1] * sum_grads[i]
        for later in tl.static_range(1, conv.WIDTH):
            added = tl.fma(taps[conv.WIDTH - 1 - later], sum_grads[i + later], total)
            if len(tap_masks) > 0:
                added = tl.where(has_bit(tap_masks[conv.WIDTH - 1 - later], i + later), added, total)
            total = added
        x_grads += (if_tap_reads(total, tap_masks, conv.WIDTH - 1, i),)
    store_runs(x_grad, row, start, channel, conv, x_grads, stored, TILE)
    return sums


@triton.jit
def _runs_gradients(
    grad, x, x_grad, sequences, conv, parts_ptr, program, parts, blocks, blocks_in_row, PREFIX: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Every `parts`-th block of a tile of channels, so that the programs go through memory side by side."""
    END: tl.constexpr = TILE.length + conv.WIDTH - 1  # the results that read a token of a run
    channel_tile, part = split_program(program, parts, TILE)
    channel, lead = find_channels(x, channel_tile, TILE)
    taps, bias = load_filter(conv, channel)
    sums, span, row_len = _zero_sums([TILE.runs, TILE.channels], conv.WIDTH), no_span(), sequences.tokens
    for block in runtime_range(part, blocks, parts):
        row, first, start = find_runs(sequences, part * 0 + block, blocks_in_row, lead, conv.DILATION, TILE)
        # Within a branch, ptxas would delay some of these loads until the others have arrived.
        x_vectors = load_vectors(x, row, start, row_len, channel, conv, 1 - conv.WIDTH, END, False, TILE)
        grad_vectors = load_vectors(grad, row, start, row_len, channel, conv, 0, END, False, TILE)
        span = follow_span(sequences, span, row, tl.maximum(first, 0))
        # With one `find_tap_masks` for the last two branches, LLVM would work out all the masks first, and spill them.
        if TILE.expects_plain and is_plain(sequences, span, row, first, conv, PREFIX, END, TILE):
            sums = _block_gradients(sums, grad, grad_vectors, x, x_vectors, x_grad, row_len, conv, taps, bias, row,
                                    start, channel, None, (), TILE)  # fmt: skip
        elif TILE.vector > 1 and cuts_a_vector(first, row_len, conv, END, TILE):
            stored, tap_masks = find_tap_masks(sequences, span, row, first, start, conv, PREFIX, END, TILE)
            sums = _block_gradients(sums, grad, (), x, (), x_grad, row_len, conv, taps, bias, row,
                                    start, channel, stored, tap_masks, TILE)  # fmt: skip
        else:
            stored, tap_masks = find_tap_masks(sequences, span, row, first, start, conv, PREFIX, END, TILE)
            sums = _block_gradients(sums, grad, grad_vectors, x, x_vectors, x_grad, row_len, conv, taps, bias, row,
                                    start, channel, stored, tap_masks, TILE)  # fmt: skip
    for k in tl.static_range(conv.WIDTH + 1):
        _store_part(parts_ptr, part.to(tl.int64), channel, tl.sum(sums[k], 0, keep_dims=True), conv, k)


@triton.jit
def _prefix_gradients(
    grad, x, x_grad, sequences, conv, initial, initial_grad, parts_ptr, first_part, program, CHANNELS: tl.constexpr
):
    """The gradients of a sequence's state and prefix, and the prefix's share of the filter's."""
    sequence, channel, row, start, length = find_prefix(sequences, program, conv.DIM, CHANNELS)
    taps, bias = load_filter(conv, channel)
    columns, sums = channel < conv.DIM, _zero_sums([CHANNELS], conv.WIDTH)
    state_ptr = initial_grad.ptr + sequence * initial_grad.sequence_stride + channel * initial_grad.channel_stride
    for step in runtime_range(tl.minimum(length, conv.HISTORY) + conv.HISTORY):
        position, total = length * 0 + step - conv.HISTORY, tl.zeros([CHANNELS], tl.float32)
        for later in range(conv.WIDTH):
            reader = position + later * conv.DILATION
            if reads(sequences, row, length, reader, position):
                inputs = prefix_inputs(sequences, x, initial, conv, sequence, channel, row, start, length, reader)
                result_grad = tl.load(token_ptr(grad, row, start + reader, channel), mask=columns).to(tl.float32)
                sum_grad = sum_gradient(result_grad, inputs, (), taps, bias, conv.SILU)
                tap = taps[0]
                for k in tl.static_range(1, conv.WIDTH):
                    tap = tl.where(later == conv.WIDTH - 1 - k, taps[k], tap)
                total = tl.fma(tap, sum_grad, total)
                if later == 0:
                    sums = _added(sums, inputs, (), sum_grad)
        rounded = rounded_to(total, x_grad.ptr.dtype.element_ty)
        column_ptr = state_ptr + (position + conv.HISTORY) * initial_grad.step_stride
        tl.store(column_ptr, rounded, mask=tl.where(position < 0, columns, False))
        x_grad_ptr = token_ptr(x_grad, row, start + position, channel)
        tl.store(x_grad_ptr, rounded, mask=tl.where(position >= 0, columns, False))
    for k in tl.static_range(conv.WIDTH + 1):
        _store_part(parts_ptr, first_part + sequence, channel, sums[k], conv, k)


@triton.jit(do_not_specialize=["prefix_programs", "run_parts", "blocks", "blocks_in_row"])
def conv1d_gradient_kernel(
    grad, x, x_grad, sequences, conv, initial, initial_grad, parts_ptr, prefix_programs, run_parts, blocks,
    blocks_in_row, PREFIX: tl.constexpr, PREFIX_CHANNELS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    if program >= prefix_programs:
        program -= prefix_programs
        _runs_gradients(
            grad, x, x_grad, sequences, conv, parts_ptr, program, run_parts, blocks, blocks_in_row, PREFIX, TILE
        )
    elif initial is not None:
        _prefix_gradients(
            grad, x, x_grad, sequences, conv, initial, initial_grad, parts_ptr, run_parts, program, PREFIX_CHANNELS
        )


@triton.jit(do_not_specialize=["parts"])
def filter_gradient_kernel(
    parts_ptr, weight_grad_ptr, bias_grad_ptr, parts, DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    PART_LEN: tl.constexpr = (WIDTH + 1) * DIM
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros([PARTS, COLUMNS], tl.float32)
    for first in runtime_range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS).to(tl.int64)[:, None]
        totals += tl.load(parts_ptr + part * PART_LEN + column, mask=(part < parts) & (column < PART_LEN), other=0)
    total, tap, channel = tl.sum(totals, 0), column // DIM, column % DIM
    weight_grad = rounded_to(total, weight_grad_ptr.dtype.element_ty)
    tl.store(weight_grad_ptr + channel * WIDTH + tap, weight_grad, mask=tap < WIDTH)
    if bias_grad_ptr is not None:
        tl.store(bias_grad_ptr + channel, rounded_to(total, bias_grad_ptr.dtype.element_ty), mask=tap == WIDTH)


@conv1d_gradient_op.plan
def plan_conv1d_gradient(
    grad: torch.Tensor,
    x: torch.Tensor,
    boundaries: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    activation: str | None,
    dilation: int,
    x_grad: torch.Tensor,
    weight_grad: torch.Tensor,
    bias_grad: torch.Tensor,
    initial_grad: torch.Tensor,
) -> list[Launch]:
    packed, conv = x.ndim == 2, filter_group(weight, bias, activation, dilation)
    sequences = sequences_group(x, boundaries) if packed else sequences_group(x, None, ids=boundaries)
    grads, tokens, x_grads = (tokens_group(each, packed) for each in (grad, x, x_grad))
    tile = backward_tile(tokens, conv, grads, x_grads)
    in_row = blocks_in_row(sequences, conv, tile)
    blocks = in_row if packed else in_row * x.shape[0]
    run_parts, prefixes = count_parts(blocks, tile), 0 if initial_states is None else sequences.total
    prefix_programs, part_len = prefixes * ceil_div(conv.DIM, PREFIX_CHANNELS), (conv.WIDTH + 1) * conv.DIM
    parts = scratch("parts", (run_parts + prefixes) * part_len, torch.float32)
    return [
        Launch(
            conv1d_gradient_kernel,
            prefix_programs + run_parts * tile.channel_tiles,
            grad=grads,
            x=tokens,
            x_grad=x_grads,
            sequences=sequences,
            conv=conv,
            initial=states_group(initial_states),
            initial_grad=None if initial_states is None else states_group(initial_grad),
            parts_ptr=parts,
            prefix_programs=prefix_programs,
            run_parts=run_parts,
            blocks=blocks,
            blocks_in_row=in_row,
            PREFIX=0 if initial_states is None else conv.HISTORY,
            PREFIX_CHANNELS=PREFIX_CHANNELS,
            TILE=tile,
            num_warps=tile.warps,
            num_stages=1,
            maxnreg=tile.registers,
        ),
        Launch(
            filter_gradient_kernel,
            ceil_div(part_len, PARTS_TILE[1]),
            parts_ptr=parts,
            weight_grad_ptr=weight_grad,
            bias_grad_ptr=None if bias is None else bias_grad,
            parts=run_parts + prefixes,
            DIM=conv.DIM,
            WIDTH=conv.WIDTH,
            PARTS=PARTS_TILE[0],
            COLUMNS=PARTS_TILE[1],
        ),
    ]
