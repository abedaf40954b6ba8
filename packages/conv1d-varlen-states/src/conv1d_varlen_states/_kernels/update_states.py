"""`pool[slots[s]]` becomes the last columns of its old contents followed by sequence s."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import WORD_OF_SIZE, Launch, ceil_div, power_of_two_above
from .packed import load_packed, shift_packed
from .pool import UNSPECIALIZED, find_sequence, pool_arguments, shift_state

TILE_BYTES = 4096
NUM_WARPS = 2
PACKED_WARPS = 4


@triton.jit(do_not_specialize=UNSPECIALIZED)
def update_states_kernel(
    pool_ptr, slots_ptr, x_ptr, cu_seqlens_ptr, has_initial_state, tokens, num_slots, skip_slot,
    pool_strides, x_strides, slots_stride, cu_seqlens_stride, flags_stride, DIM: tl.constexpr, STATE_LEN: tl.constexpr,
    STEPS: tl.constexpr, PACKED: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    CHANNEL_TILES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    slot, start, length, continued = find_sequence(
        (tl.program_id(0) // CHANNEL_TILES).to(tl.int64), slots_ptr, cu_seqlens_ptr, has_initial_state, tokens,
        num_slots, skip_slot, slots_stride, cu_seqlens_stride, flags_stride,
    )  # fmt: skip
    if length > 0:
        first_channel = (tl.program_id(0) % CHANNEL_TILES).to(tl.int64) * CHANNELS
        state_ptr, sequence_ptr = pool_ptr + slot * pool_strides[0], x_ptr + start * x_strides[0]
        if PACKED:
            old = load_packed(state_ptr, continued & (length < STATE_LEN), first_channel, DIM, STATE_LEN, CHANNELS)
            shift_packed(old, state_ptr, sequence_ptr, length, first_channel, x_strides[0], DIM, CHANNELS)
        else:
            shift_state(
                state_ptr, sequence_ptr, length, continued, first_channel, pool_strides, x_strides,
                DIM, STATE_LEN, STEPS, CHANNELS,
            )  # fmt: skip


def plan_update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    skip_slot: int | None,
) -> Launch:
    arguments, dim = pool_arguments(pool, slots, x, cu_seqlens, has_initial_state, skip_slot), x.shape[1]
    channels, warps = min(TILE_BYTES // x.element_size() // arguments["STEPS"], power_of_two_above(dim)), NUM_WARPS
    if arguments["PACKED"]:  # with more than one word of channels each, threads would trade them through shared memory
        channels, warps = 4 * 32 * PACKED_WARPS, PACKED_WARPS
    word = WORD_OF_SIZE[x.element_size()]
    return Launch(
        update_states_kernel,
        len(slots) * ceil_div(dim, channels),
        view_as={"pool_ptr": word, "x_ptr": word},
        CHANNELS=channels,
        num_warps=warps,
        **arguments,
    )
