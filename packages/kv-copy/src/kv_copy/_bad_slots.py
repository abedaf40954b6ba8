"""Finding and reporting the slots that a correct engine never writes to."""

import torch

from ._checks import check_first_bad_slot
from ._runtime.checks import slot_to_skip


def first_bad_slot(slots: torch.Tensor, num_slots: int, skip_slot: int | None) -> torch.Tensor:
    """The index of the first slot that is past the end or repeats an earlier one, or `len(slots)` if none does."""
    check_first_bad_slot(slots, num_slots, skip_slot)
    ordered, index = slots.long().sort(stable=True)
    bad = ordered >= num_slots
    bad[1:] |= ordered[1:] == ordered[:-1]
    bad &= (ordered >= 0) & (ordered != slot_to_skip(skip_slot))
    return torch.nn.functional.pad(index[bad], (0, 1), value=len(slots)).min()


def refuse_slot(slots: torch.Tensor, num_slots: int, index: int) -> None:
    if index == len(slots):
        return
    slot = int(slots[index])
    if slot >= num_slots:
        raise ValueError(f"slots[{index}] must be less than the {num_slots} slots of the cache, got {slot}")
    earlier = int((slots == slot).nonzero()[0])
    raise ValueError(f"slots[{index}] must not repeat an earlier slot, got {slot}, which is also slots[{earlier}]")
