# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""What the operations share that copy slots within a list of caches."""

from collections.abc import Callable, Sequence
from typing import Annotated

import torch

from .checks import INDEX_DTYPES, check_bool, check_tensor, check_writable
from .parameters import WRITTEN

MAX_CACHES = 448  # their addresses are a kernel's arguments, which must fit in 4 KB

# A cache's size is part of the layout. If it were free, each call would read every cache's shape.
MovedCaches = Annotated[Sequence[torch.Tensor], WRITTEN]


def check_move(
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    caches: Sequence[torch.Tensor],
    disjoint: bool,
    check_cache: Callable[[str, torch.Tensor], None],
) -> None:
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"caches must be a list of tensors, got {type(caches).__name__}")
    if len(caches) > MAX_CACHES:
        raise ValueError(f"caches must hold at most {MAX_CACHES} tensors, got {len(caches)}")
    check_bool("disjoint", disjoint)
    check_tensor("src_slots", src_slots, ["pairs"], dtypes=INDEX_DTYPES)
    check_tensor("dst_slots", dst_slots, src_slots.shape, dtypes=INDEX_DTYPES, device=src_slots.device)
    for i, cache in enumerate(caches):
        check_tensor(f"caches[{i}]", cache, device=src_slots.device)
        check_cache(f"caches[{i}]", cache)
        check_writable(f"caches[{i}]", cache)
