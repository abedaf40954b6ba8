"""`out[t] = activation(bias + sum over k of weight[:, k] * x[t - WIDTH + 1 + k])`, and the new states.

Only a sequence's first `WIDTH - 1` tokens, its head, depend on the old state. For each tile of channels, one program
computes a head and then updates that state, so no program can overwrite a state that another has yet to read. The
other programs take a span of packed tokens each, whichever sequences it crosses, and leave the heads alone.
"""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import LOG2_E, find_owner, is_real, rounded_to, wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, power_of_two_above, strides_of
from .packed import as_channels, load_packed, shift_packed
from .pool import UNSPECIALIZED, find_sequence, pool_arguments, shift_state

CHANNELS = 512  # for a width of up to 4
MIN_SPAN, MAX_SPAN = 8, 16  # on an H200, 32 take 4% longer for 16,384 tokens
BUSY_PROGRAMS = 2048  # about what fills a GPU

_MAX_SPAN = tl.constexpr(MAX_SPAN)


@triton.jit
def _load_filter(
    weight_ptr, bias_ptr, channel, weight_strides, bias_stride, DIM: tl.constexpr, WIDTH: tl.constexpr,
    IN_WORDS: tl.constexpr,
):  # fmt: skip
    """A vector of weights for each tap, and the bias."""
    taps = ()
    if IN_WORDS:  # the usual filter, four 16-bit taps, is one word. Decode would spend most of its loads on them
        word = tl.load(weight_ptr.to(tl.pointer_type(tl.int64)) + channel, mask=channel < DIM)
        for k in tl.static_range(WIDTH):
            taps += ((word >> (16 * k)).to(tl.int16).to(weight_ptr.dtype.element_ty, bitcast=True).to(tl.float32),)
    else:
        tap_ptr = weight_ptr + channel * weight_strides[0]
        for _ in tl.static_range(WIDTH):
            taps += (tl.load(tap_ptr, mask=channel < DIM).to(tl.float32),)
            tap_ptr += weight_strides[1]
    if bias_ptr is None:
        bias = tl.zeros(channel.shape, tl.float32)
    else:
        bias = tl.load(bias_ptr + channel * bias_stride, mask=channel < DIM).to(tl.float32)
    return taps, bias


@triton.jit
def _convolve(
    before, x_ptr, out_ptr, count, stored, channel, columns, taps, bias, x_strides, out_strides,
    SILU: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Slide the filter over `count` tokens, given those `before` them.

    `stored` has a bit for each result that is stored. None stands for all, and needs an `UNROLL` of 1.
    """
    window = ()
    for k in tl.static_range(len(before)):
        window += (before[k].to(tl.float32),)
    first = 0
    while first < count:
        rows = ()
        for i in tl.static_range(UNROLL):
            rows += (tl.load(x_ptr + channel * x_strides[1], mask=tl.where(first + i < count, columns, False)),)
            x_ptr += x_strides[0]
        for i in tl.static_range(UNROLL):
            inputs = window + (rows[i].to(tl.float32),)
            total = bias
            for k in tl.static_range(len(taps)):
                total = tl.fma(taps[k], inputs[k], total)
            if SILU:  # a division would spend three more instructions on a range that cannot matter here
                root = tl.rsqrt(1 + tl.exp2(total * -LOG2_E))
                total = total * root * root
            wanted = columns if stored is None else tl.where((stored >> (first + i)) & 1 != 0, columns, False)
            tl.store(out_ptr + channel * out_strides[1], rounded_to(total, out_ptr.dtype.element_ty), mask=wanted)
            out_ptr += out_strides[0]
            window = inputs[1:]
        first += UNROLL


@triton.jit
def _bit_for_each(flags):
    return tl.sum(flags.to(tl.int32) << tl.arange(0, flags.shape[0]))


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "sequences", "span", "spans"])
def causal_conv1d_kernel(
    pool_ptr, slots_ptr, x_ptr, cu_seqlens_ptr, has_initial_state, weight_ptr, bias_ptr, out_ptr, tokens, sequences,
    num_slots, skip_slot, span, spans, pool_strides, x_strides, slots_stride, cu_seqlens_stride, flags_stride,
    weight_strides, bias_stride, out_strides, DIM: tl.constexpr, STATE_LEN: tl.constexpr, STEPS: tl.constexpr,
    PACKED: tl.constexpr, WIDTH: tl.constexpr, IN_WORDS: tl.constexpr, SILU: tl.constexpr, CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    CHANNEL_TILES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    item = (tl.program_id(0) // CHANNEL_TILES).to(tl.int64)
    first_channel = (tl.program_id(0) % CHANNEL_TILES).to(tl.int64) * CHANNELS
    channel = first_channel + tl.arange(0, CHANNELS)
    columns = channel < DIM

    if item < spans:
        first = item * span
        count = tl.minimum(tokens - first, span).to(tl.int32)
        token = first + tl.arange(0, _MAX_SPAN)
        owner, owner_start, owned = find_owner(cu_seqlens_ptr, cu_seqlens_stride, sequences, token, tokens)
        owner_slot = tl.load(slots_ptr + owner.to(tl.int64) * slots_stride, mask=owned, other=-1)
        real, in_span = is_real(owner_slot, num_slots, skip_slot), token < first + count
        zeroed = _bit_for_each(in_span & ~real)
        stored = _bit_for_each(in_span & real & (token - owner_start >= WIDTH - 1))
        span_ptr, target_ptr = x_ptr + first * x_strides[0], out_ptr + first * out_strides[0]
        if stored != 0:
            before = ()
            for back in tl.static_range(WIDTH - 1, 0, -1):
                row_ptr = span_ptr - tl.full((), back, tl.int64) * x_strides[0] + channel * x_strides[1]
                before += (tl.load(row_ptr, mask=tl.where(first >= back, columns, False)),)
            taps, bias = _load_filter(weight_ptr, bias_ptr, channel, weight_strides, bias_stride, DIM, WIDTH, IN_WORDS)
            _convolve(
                before, span_ptr, target_ptr, count, stored, channel, columns, taps, bias, x_strides, out_strides,
                SILU, UNROLL,
            )  # fmt: skip
        while zeroed != 0:
            tl.store(target_ptr + channel * out_strides[1], 0, mask=tl.where(zeroed & 1 != 0, columns, False))
            target_ptr += out_strides[0]
            zeroed >>= 1
    else:
        slot, start, length, continued = find_sequence(
            item - spans, slots_ptr, cu_seqlens_ptr, has_initial_state, tokens, num_slots, skip_slot, slots_stride,
            cu_seqlens_stride, flags_stride,
        )  # fmt: skip
        taps, bias = _load_filter(weight_ptr, bias_ptr, channel, weight_strides, bias_stride, DIM, WIDTH, IN_WORDS)
        if length > 0:
            state_ptr, sequence_ptr = pool_ptr + slot * pool_strides[0], x_ptr + start * x_strides[0]
            # The update comes before the arithmetic, so that its loads overlap those of the old state.
            old = ()
            if PACKED:
                words = load_packed(state_ptr, continued, first_channel, DIM, STATE_LEN, CHANNELS)
                shift_packed(words, state_ptr, sequence_ptr, length, first_channel, x_strides[0], DIM, CHANNELS)
                for step in tl.static_range(STATE_LEN - WIDTH + 1, STATE_LEN):
                    old += (as_channels(words[step], pool_ptr.dtype.element_ty),)
            else:
                for step in tl.static_range(STATE_LEN - WIDTH + 1, STATE_LEN):
                    column_ptr = state_ptr + channel * pool_strides[1] + tl.full((), step, tl.int64) * pool_strides[2]
                    old += (tl.load(column_ptr, mask=tl.where(continued, columns, False), other=0),)
                shift_state(
                    state_ptr, sequence_ptr, length, continued, first_channel, pool_strides, x_strides,
                    DIM, STATE_LEN, STEPS, CHANNELS,
                )  # fmt: skip
            _convolve(
                old, sequence_ptr, out_ptr + start * out_strides[0], tl.minimum(length, WIDTH - 1).to(tl.int32), None,
                channel, columns, taps, bias, x_strides, out_strides, SILU, 1,
            )  # fmt: skip


def _choose_tile(pool: torch.Tensor, tokens: int, sequences: int, width: int) -> tuple[int, int, int]:
    """Channels, warps, and tokens whose loads are in flight together."""
    if tokens > 2 * sequences:
        warps, unroll = 4, 8
    elif pool.stride(1) == 1 and sequences * pool.shape[1] >= BUSY_PROGRAMS * CHANNELS // 2:
        warps, unroll = 2, 1  # on an H200, 16-byte loads take 17% off decode for 256 sequences, and add 8% for 8
    else:
        warps, unroll = 4, 2
    # A thread keeps a weight and a token for each tap of each of its channels, and the code grows with the taps.
    crowding = power_of_two_above(ceil_div(width, 4))
    return max(CHANNELS // crowding, 32 * warps), warps, max(2 * unroll // max(crowding, 2), 1)


def plan_causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    skip_slot: int | None,
    out: torch.Tensor,
) -> Launch:
    (tokens, dim), width = x.shape, weight.shape[1]
    channels, warps, unroll = _choose_tile(pool, tokens, len(slots), width)
    channel_tiles = ceil_div(dim, channels)
    span = MAX_SPAN if tokens * channel_tiles >= MAX_SPAN * BUSY_PROGRAMS else MIN_SPAN
    return Launch(
        causal_conv1d_kernel,
        (ceil_div(tokens, span) + len(slots)) * channel_tiles,
        sequences=len(slots),
        span=span,
        spans=ceil_div(tokens, span),
        weight_strides=weight.stride(),
        bias_stride=strides_of(bias, 1)[0],
        out_strides=out.stride(),
        WIDTH=width,
        IN_WORDS=(width, *weight.stride(), weight.element_size(), weight.data_ptr() % 8) == (4, 4, 1, 2, 0),
        SILU=activation == "silu",
        CHANNELS=channels,
        UNROLL=unroll,
        num_warps=warps,
        **pool_arguments(pool, slots, x, cu_seqlens, has_initial_state, skip_slot),
    )
