"""A debugging check of the slots that a step is about to write to."""

import torch

from ._bad_slots import first_bad_slot, refuse_slot
from ._checks import check_first_bad_slot
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_first_bad_slot: Operation[torch.Tensor] = Operation(
    "first_bad_slot",
    "Tensor slots",
    "SymInt num_slots, SymInt? skip_slot",
    results=1,
    check=check_first_bad_slot,
    plan="first_bad_slot.plan_first_bad_slot",
    reference=first_bad_slot,
)


def _check(slots: torch.Tensor, num_slots: int, skip_slot: int | None, backend: str) -> None:
    refuse_slot(slots, num_slots, int(_first_bad_slot((slots,), (num_slots, skip_slot), backend)))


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
    """Raise a `ValueError` that names the first slot that is past the end or repeats an earlier one.

    For debugging: it waits for the device, so a CUDA graph cannot capture it.

    Args:
        slots: int32 or int64 `[tokens]`. Negative slots are padding, and may repeat.
        num_slots: slots in the cache.
        skip_slot: one more slot that counts as padding.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    if torch.compiler.is_compiling():
        _traceable_check(_ANCHOR, slots, num_slots, skip_slot, backend)
    else:
        _check(slots, num_slots, skip_slot, backend)
