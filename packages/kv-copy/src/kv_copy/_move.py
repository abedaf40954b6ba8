"""Copying slots within caches."""

from collections.abc import Sequence

import torch

from ._checks import check_cache
from ._runtime.backend import Backend
from ._runtime.checks import check_bool, check_same_slots
from ._runtime.moves import MovedCaches, check_move
from ._runtime.operation import operation
from ._runtime.parameters import Batched
from ._runtime.row_formats import check_format, check_formatted_cache


@operation()
def move_op(
    src_slots: Batched, dst_slots: Batched, caches: MovedCaches, paged: bool, format: str | None, disjoint: bool
) -> None:
    check_bool("paged", paged)
    row = None if format is None else check_format("format", format, paged)

    def check_each(name: str, cache: torch.Tensor) -> None:
        if row is None:
            check_cache(name, cache, paged)
        else:
            check_formatted_cache(name, cache, row, paged)
        check_same_slots(name, cache, "caches[0]", caches[0], paged)

    check_move(src_slots, dst_slots, caches, disjoint, check_each)


def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    paged: bool = False,
    format: str | None = None,
    disjoint: bool = False,
    backend: Backend = "auto",
) -> None:
    """In each cache, `cache[dst_slots] = cache[src_slots]`, as if all rows were read before any is written.

    It takes two launches and scratch memory for the moved rows, however many caches there are.
    The writes record no gradient.

    Args:
        caches: a list of up to 448, such as a model's layers, with the same slots. Rows and dtypes may differ.
        src_slots: int32 or int64 `[pairs]`. A pair is skipped if either slot is negative or past the end.
        dst_slots: likewise.
        paged: whether each cache's first two dimensions together count the slots.
        format: the caches' row format, as in `scatter_mla_fp8`. A split one must be named, or its scales are
            corrupted. For the same reason, move an index cache with `nsa_index_cache.move`.
        disjoint: a promise that no destination is also a source. It then takes one launch and no scratch.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    move_op(src_slots, dst_slots, caches, paged, format, disjoint, backend)
