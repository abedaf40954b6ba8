"""The launches behind `move`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from .._move import move_op
from .._runtime.device_move import MOVE_TILE_BYTES, Part, move_launches, split_page_parts
from .._runtime.plan import Launch, pointer
from .._runtime.row_formats import FORMATS
from .copies import describe_copy


@move_op.plan
def plan_move(
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    caches: Sequence[torch.Tensor],
    paged: bool,
    format: str | None,
    disjoint: bool,
) -> list[Launch]:
    def pointer_and_parts(cache: torch.Tensor) -> tuple[Any, tuple[Part, ...]]:
        if format is not None and (row := FORMATS[format]).split:
            return pointer(cache, tl.int8), split_page_parts(cache, cache.shape[1], row.data_bytes, row.scale_bytes)
        copy = describe_copy(cache, cache, paged, tile_bytes=MOVE_TILE_BYTES)
        return pointer(cache, copy.cache_word), (Part(copy.pages, copy.cache_strides, copy.chunks),)

    return move_launches(src_slots, dst_slots, [pointer_and_parts(each) for each in caches if each.numel()], disjoint)
