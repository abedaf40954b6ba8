"""The launches behind `move`."""

from collections.abc import Sequence

import torch
import triton.language as tl

from .._move import move_op
from .._pages import SCALE_BYTES, page_size_of
from .._runtime.device_move import move_launches, split_page_parts
from .._runtime.plan import Launch, pointer


@move_op.plan
def plan_move(
    src_slots: torch.Tensor, dst_slots: torch.Tensor, caches: Sequence[torch.Tensor], head_dim: int, disjoint: bool
) -> list[Launch]:
    described = [
        (pointer(cache, tl.int8), split_page_parts(cache, page_size_of(cache, head_dim), head_dim, SCALE_BYTES))
        for cache in caches
    ]
    return move_launches(src_slots, dst_slots, described, disjoint)
