"""Copying slots within caches."""

from collections.abc import Sequence

import torch

from . import reference
from ._checks import check_cache_list, check_move
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_move: Operation[None] = Operation(
    "move",
    "Tensor src_slots, Tensor dst_slots, Tensor(a!)[] caches",
    "bool paged, bool disjoint",
    check=check_move,
    plan="move.plan_move",
    reference=reference.move,
)


def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    paged: bool = False,
    disjoint: bool = False,
    backend: Backend = "auto",
) -> None:
    """In each cache, `cache[dst_slots] = cache[src_slots]`, as if all rows were read before any is written.

    It takes two launches and scratch memory for the moved rows, however many caches there are.
    For inference: no gradient is recorded.

    Args:
        caches: a list of up to 448, such as a model's layers, with the same slots. Rows and dtypes may differ.
        src_slots: int32 or int64 `[pairs]`. A pair is skipped if either slot is negative or past the end.
        dst_slots: likewise.
        paged: whether each cache's first two dimensions together count the slots.
        disjoint: a promise that no destination is also a source. It then takes one launch and no scratch.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    check_cache_list(caches)
    _move((src_slots, dst_slots, *caches), (paged, disjoint), backend)
