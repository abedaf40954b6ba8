"""A debugging check of the slots that a step is about to write to."""

from typing import Annotated

import torch

from ._runtime.backend import Backend
from ._runtime.checks import check_int, check_slots_to_write, traced_int
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Free
from ._runtime.plan import Result


@operation(outs=0)
def first_bad_slot_op(slots: Batched, num_slots: Annotated[int, Free(shrinks=False)], skip_slot: int | None) -> Result:
    """The index of the first slot that is past the end or repeats an earlier one, or `len(slots)` if none does."""
    check_slots_to_write(slots, skip_slot, None)
    check_int("num_slots", num_slots, 0)
    return Result("out", (), torch.int64)


def _check(slots: torch.Tensor, num_slots: int, skip_slot: int | None, backend: str) -> None:
    index = int(first_bad_slot_op(slots, num_slots, skip_slot, backend))
    if index == len(slots):
        return
    slot = int(slots[index])
    if slot >= num_slots:
        raise ValueError(f"slots[{index}] must be less than the {num_slots} slots of the cache, got {slot}")
    earlier = int((slots == slot).nonzero()[0])
    raise ValueError(f"slots[{index}] must not repeat an earlier slot, got {slot}, which is also slots[{earlier}]")


# torch.compile drops a call that returns nothing, unless it is declared to write to a tensor that outlives the graph.
_ANCHOR = torch.zeros(1, device="cpu")


@torch.library.custom_op("kv_copy::check_slots", mutates_args=["anchor"])
def _traceable_check(
    anchor: torch.Tensor, slots: torch.Tensor, num_slots: int, skip_slot: int | None, backend: str
) -> None:
    _check(slots, num_slots, skip_slot, backend)


def check_slots(
    slots: torch.Tensor, num_slots: int, *, skip_slot: int | None = None, backend: Backend = "auto"
) -> None:
    """Check that the slots of a write are distinct and inside the cache.

    This is for debugging. It makes several launches, allocates scratch memory and waits for the GPU, so a CUDA graph
    cannot capture it.

    Args:
        slots: int32 or int64 `[tokens]`. Negative slots are padding, and may repeat.
        num_slots: how many slots the cache has.
        skip_slot: a reserved slot that also counts as padding.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Raises:
        ValueError: if a slot is past the end or repeats an earlier one. The message names the first such slot.
    """
    if torch.compiler.is_compiling():
        _traceable_check(_ANCHOR, slots, traced_int(num_slots), traced_int(skip_slot), backend)
    else:
        _check(slots, num_slots, skip_slot, backend)
