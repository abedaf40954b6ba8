"""A sequence's state in its pool, for the kernels that update it."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_functions import is_real, request_span
from .._runtime.launch import power_of_two_above
from .packed import is_packed

MAX_STEPS = 8
UNSPECIALIZED = ["has_initial_state", "tokens", "num_slots", "skip_slot"]


def pool_arguments(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    skip_slot: int | None,
) -> dict[str, Any]:
    num_slots, dim, state_len = pool.shape
    return {
        "tokens": len(x),
        "num_slots": num_slots,
        "skip_slot": slot_to_skip(skip_slot),
        "pool_strides": pool.stride(),
        "x_strides": x.stride(),
        "slots_stride": slots.stride(0),
        "cu_seqlens_stride": cu_seqlens.stride(0),
        "flags_stride": has_initial_state.stride(0) if isinstance(has_initial_state, torch.Tensor) else None,
        "DIM": dim,
        "STATE_LEN": state_len,
        "STEPS": min(power_of_two_above(state_len), MAX_STEPS),
        "PACKED": is_packed(pool, x),
    }


@triton.jit
def find_sequence(
    sequence, slots_ptr, cu_seqlens_ptr, has_initial_state, tokens, num_slots, skip_slot, slots_stride,
    cu_seqlens_stride, flags_stride,
):  # fmt: skip
    """A sequence's slot, first token and length, which is 0 if it is skipped, and whether its old state counts."""
    slot = tl.load(slots_ptr + sequence * slots_stride)
    start, end, in_order = request_span(cu_seqlens_ptr, cu_seqlens_stride, sequence, True, tokens)
    if flags_stride is not None:
        has_initial_state = tl.load(has_initial_state + sequence * flags_stride)
    length = tl.where(in_order & is_real(slot, num_slots, skip_slot), end - start, 0)
    return slot.to(tl.int64), start.to(tl.int64), length.to(tl.int64), has_initial_state != 0


@triton.jit
def shift_state(
    state_ptr, x_ptr, length, continued, first_channel, pool_strides, x_strides, DIM: tl.constexpr,
    STATE_LEN: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """For some channels, keep the last `STATE_LEN` of the old state followed by the `length` tokens at `x_ptr`.

    No other program may touch these channels of the state.
    """
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    for first_step in range(0, STATE_LEN, STEPS):
        step = first_step + tl.arange(0, STEPS).to(tl.int64)[:, None]
        exists, token = (channel < DIM) & (step < STATE_LEN), length - STATE_LEN + step
        state = tl.load(x_ptr + token * x_strides[0] + channel * x_strides[1], mask=exists & (token >= 0), other=0)
        target_ptr = state_ptr + channel * pool_strides[1] + step * pool_strides[2]
        is_kept = exists & tl.where(continued, token < 0, False)
        state = tl.where(is_kept, tl.load(target_ptr + length * pool_strides[2], mask=is_kept), state)
        tl.debug_barrier()  # threads overwrite columns that other threads of this program read
        tl.store(target_ptr, state, mask=exists)
