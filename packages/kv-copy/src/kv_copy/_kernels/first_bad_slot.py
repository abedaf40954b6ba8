"""The index of the first slot that is past the end or repeats an earlier one, found with a hash table."""

import torch
import triton
import triton.language as tl

from .._check_slots import first_bad_slot_op
from .._runtime.device_functions import load_slots, slots_group, wait_for_earlier_kernels
from .._runtime.plan import Fill, Launch, Step, pointer, scratch
from .._runtime.sizes import ceil_div, next_power_of_2
from .tiles import CHECKED_SLOTS, NUM_WARPS


@triton.jit(do_not_specialize=["num_slots", "cells"])
def first_bad_slot_kernel(slots, num_slots, table_ptr, cells, out_ptr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """The table is `[cells, 2]`: a slot and the first index known to hold it. `out` starts as the number of slots.

    An empty cell holds -1 for both.
    """
    wait_for_earlier_kernels(OVERLAP)
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    slot = load_slots(slots, index).to(tl.int64)
    counts = (slot >= 0) & (slot != slots.skipped)

    # Probe for the slot's cell or an empty one. The swap has no mask, so padding swaps "empty" for itself.
    empty = tl.full((TILE,), -1, tl.int64)
    key = tl.where(counts, slot, empty)
    cell = ((tl.where(counts, slot, index) * 0x2545F4914F6CDD1D) >> 32) & (cells - 1)
    searching = TILE
    while searching > 0:
        found = tl.atomic_cas(table_ptr + 2 * cell, empty, key)
        taken = counts & (found != empty) & (found != key)
        cell = tl.where(taken, (cell + 1) & (cells - 1), cell)
        searching = tl.sum(taken.to(tl.int32))

    # Counted from the end, the first index is the greatest. Of any two that meet, the later one is a repeat.
    from_end = slots.length - index
    met = tl.atomic_max(table_ptr + 2 * cell + 1, from_end, mask=counts)
    bad = tl.where(slot >= num_slots, from_end, tl.minimum(met, from_end))
    tl.atomic_min(out_ptr, slots.length - tl.max(tl.where(counts, bad, -1)))


@first_bad_slot_op.plan
def plan_first_bad_slot(slots: torch.Tensor, num_slots: int, skip_slot: int | None, out: torch.Tensor) -> list[Step]:
    tokens = slots.shape[0]
    cells = next_power_of_2(2 * tokens)
    table = scratch("table", 2 * cells, torch.int64)
    find = Launch(
        first_bad_slot_kernel,
        ceil_div(tokens, CHECKED_SLOTS),
        slots=slots_group(slots, skip_slot),
        num_slots=num_slots,
        table_ptr=table,
        cells=cells,
        out_ptr=out,
        TILE=CHECKED_SLOTS,
        num_warps=NUM_WARPS,
    )
    return [Fill(pointer(out), tokens), Fill(table, -1), find]
