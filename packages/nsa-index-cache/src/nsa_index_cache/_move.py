"""Copying slots within caches, each key with its scale."""

from collections.abc import Sequence

import torch

from ._layout import check_cache, page_size_of
from ._runtime.backend import Backend
from ._runtime.checks import check_int, is_traced
from ._runtime.moves import MovedCaches, check_move
from ._runtime.operation import operation
from ._runtime.parameters import Batched


@operation()
def move_op(src_slots: Batched, dst_slots: Batched, caches: MovedCaches, head_dim: int, disjoint: bool) -> None:
    def check_each(name: str, cache: torch.Tensor) -> None:
        check_cache(cache, head_dim, name)
        if not is_traced(head_dim):
            pages, wanted = ([each.shape[0], page_size_of(each, head_dim)] for each in (cache, caches[0]))
            if pages != wanted:
                raise ValueError(f"{name} must have caches[0]'s pages and page size, {wanted}, got {pages}")

    check_int("head_dim", head_dim, 1)
    check_move(src_slots, dst_slots, caches, disjoint, check_each)


def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    head_dim: int = 128,
    disjoint: bool = False,
    backend: Backend = "auto",
) -> None:
    """In each cache, copy the keys and scales at `src_slots` to `dst_slots`, as if all were read before any is written.

    It takes two launches and scratch memory for what is moved, however many caches there are.

    Args:
        caches: a list of up to 448, such as a model's layers, with the same pages. Each is as for `store`.
        src_slots: int32 or int64 `[pairs]`. A pair is skipped if either slot is negative or past the end.
        dst_slots: likewise.
        head_dim: bytes in a key.
        disjoint: a promise that no destination is also a source. It then takes one launch and no scratch.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    move_op(src_slots, dst_slots, caches, head_dim, disjoint, backend)
