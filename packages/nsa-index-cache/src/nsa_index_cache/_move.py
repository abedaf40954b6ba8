"""Copying slots within caches, each key with its scale."""

from collections.abc import Sequence

import torch

from ._checks import check_cache
from ._pages import page_size_of
from ._runtime.backend import Backend
from ._runtime.checks import check_int, is_traced
from ._runtime.moves import MovedCaches, check_move
from ._runtime.operation import operation
from ._runtime.parameters import Batched


@operation()
def move_op(src_slots: Batched, dst_slots: Batched, caches: MovedCaches, head_dim: int, disjoint: bool) -> None:
    def check_each(name: str, cache: torch.Tensor) -> None:
        check_cache(name, cache, head_dim)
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
    """Copy keys with their scales from some slots to others, within each cache of a list.

    The result is as if all slots were read before any is written. That takes two launches, however many caches there
    are, and scratch memory for what is moved. Each new length of list compiles new kernels.

    Args:
        caches: a list of up to 448 caches, such as one for each layer, with the same page size and number of pages.
            Each is uint8 `[pages, page_size * (head_dim + 4)]`, or the same bytes in vLLM's or DeepGEMM's shape.
        src_slots: int32 or int64 `[pairs]`, the slots to read. A pair is skipped if either of its slots is negative or
            past the end.
        dst_slots: int32 or int64 `[pairs]`, the slots to write.
        head_dim: the width of a key.
        disjoint: a promise, which is not checked, that no destination is also a source. The call then takes one launch
            and no scratch memory.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    move_op(src_slots, dst_slots, caches, head_dim, disjoint, backend)
