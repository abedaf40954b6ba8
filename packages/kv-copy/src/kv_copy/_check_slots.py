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


# Declared to write to `slots`, or torch.compile would drop a call that returns nothing.
_traceable_check = torch.library.custom_op("kv_copy::check_slots", _check, mutates_args=["slots"])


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
    (_traceable_check if torch.compiler.is_compiling() else _check)(slots, num_slots, skip_slot, backend)
