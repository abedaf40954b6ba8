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
    """Copy rows within each cache of a list: `cache[dst_slots] = cache[src_slots]`.

    The result is as if all rows were read before any is written. That takes two launches, however many caches there
    are, and scratch memory for the moved rows. Each new length of list compiles new kernels.

    **This corrupts a cache whose pages keep their scales apart from their rows, unless you name its `format`.** Pass
    `format` for a split MLA cache. Move an index-key cache, such as `[pages, 64, 132]`, with `nsa_index_cache.move`.

    Args:
        caches: a list of up to 448 caches, such as one for each layer. Each is `[slots, *row]`, or
            `[pages, page_size, *row]` if `paged`. They must have the same slots, but may differ in row shape and dtype.
        src_slots: int32 or int64 `[pairs]`, the slots to read. A pair is skipped if either of its slots is negative or
            past the end.
        dst_slots: int32 or int64 `[pairs]`, the slots to write.
        paged: whether each cache's first two dimensions together count the slots.
        format: the row format of all the caches, as in `scatter_mla_fp8`. Only a split format has to be named.
        disjoint: a promise, which is not checked, that no destination is also a source. The call then takes one launch
            and no scratch memory.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    move_op(src_slots, dst_slots, caches, paged, format, disjoint, backend)
