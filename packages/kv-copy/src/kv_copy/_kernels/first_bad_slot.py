"""The index of the first slot that is past the end or repeats an earlier one, found with a hash table."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, power_of_two_above
from .._runtime.memory import Launcher, with_scratch

TILE = 256


@triton.jit(do_not_specialize=["tokens", "num_slots", "skip_slot", "cells"])
def first_bad_slot_kernel(
    slots_ptr, out_ptr, scratch_ptr, tokens, num_slots, skip_slot, cells, slots_stride, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`scratch` is `[cells, 2]`: a slot and the first index known to hold it. `out` starts as `tokens`.

    An empty cell holds -1 for both.
    """
    wait_for_earlier_kernels(OVERLAP)
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots_ptr + index * slots_stride, mask=index < tokens, other=-1).to(tl.int64)
    counts = (slot >= 0) & (slot != skip_slot)

    # Probe for the slot's cell or an empty one. The swap has no mask, so padding swaps "empty" for itself.
    empty = tl.full((TILE,), -1, tl.int64)
    key = tl.where(counts, slot, empty)
    cell = ((tl.where(counts, slot, index) * 0x2545F4914F6CDD1D) >> 32) & (cells - 1)
    searching = TILE
    while searching > 0:
        found = tl.atomic_cas(scratch_ptr + 2 * cell, empty, key)
        taken = counts & (found != empty) & (found != key)
        cell = tl.where(taken, (cell + 1) & (cells - 1), cell)
        searching = tl.sum(taken.to(tl.int32))

    # Counted from the end, the first index is the greatest. Of any two that meet, the later one is a repeat.
    from_end = tokens - index
    met = tl.atomic_max(scratch_ptr + 2 * cell + 1, from_end, mask=counts)
    bad = tl.where(slot >= num_slots, from_end, tl.minimum(met, from_end))
    tl.atomic_min(out_ptr, tokens - tl.max(tl.where(counts, bad, -1)))


def plan_first_bad_slot(slots: torch.Tensor, num_slots: int, skip_slot: int | None, out: torch.Tensor) -> Launcher:
    tokens, device = len(slots), slots.device
    cells = power_of_two_above(2 * tokens)
    launch = Launch(
        first_bad_slot_kernel,
        ceil_div(tokens, TILE),
        tokens=tokens,
        num_slots=num_slots,
        skip_slot=slot_to_skip(skip_slot),
        cells=cells,
        slots_stride=slots.stride(0),
        TILE=TILE,
        num_warps=4,
    )

    def find(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        _, out, scratch = operands
        out.fill_(tokens)
        scratch.fill_(-1)
        launch(operands, addresses)

    return with_scratch(find, 2 * cells, torch.int64, device)
