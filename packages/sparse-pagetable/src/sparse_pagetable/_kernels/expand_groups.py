"""`out[query, rank * size + j] = groups[query, i] * size + j`, where `rank` counts the valid groups before i.

The incomplete last group follows, and the rest is -1.
"""

import torch
import triton
import triton.language as tl

from .._expand_groups import expand_groups_op
from .._runtime.device_functions import (
    free_width_matrix,
    indices_group,
    load_entry,
    runtime_range,
    wait_for_earlier_kernels,
)
from .._runtime.plan import Launch
from .tiles import EXPAND_WARPS, expand_tile


@triton.jit(do_not_specialize=["k"])
def expand_groups_kernel(groups, lengths, k, out, SIZE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(load_entry(lengths, query), 0), 2**31 - 1).to(tl.int32)
    complete, tail = length // SIZE, length % SIZE
    groups_ptr, out_ptr = groups.ptr + query * groups.row_stride, out.ptr + query * out.row_stride
    count = 0
    for first in runtime_range(0, k, TILE.groups):
        column = first + tl.arange(0, TILE.groups)
        group = tl.load(groups_ptr + column.to(tl.int64) * groups.column_stride, mask=column < k, other=-1)
        valid = (group >= 0) & (group < complete)
        rank = count + tl.cumsum(valid.to(tl.int32), 0) - valid.to(tl.int32)
        # Padding fills the row from its end, which leaves just the room for the incomplete group.
        place = tl.where(valid, rank * SIZE, (k - (column - rank)) * SIZE - 1)[:, None]
        start = tl.where(valid, group.to(tl.int32) * SIZE, -SIZE)[:, None]
        for first_member in range(0, SIZE, TILE.members):
            member = first_member + tl.arange(0, TILE.members)[None, :]
            target_ptr = out_ptr + (place + member).to(tl.int64) * out.column_stride
            tl.store(target_ptr, tl.maximum(start + member, -1), mask=(column < k)[:, None] & (member < SIZE))
        count += tl.sum(valid.to(tl.int32))
    for first_member in range(0, SIZE - 1, TILE.members):
        offset = first_member + tl.arange(0, TILE.members)
        position = tl.where(offset < tail, complete * SIZE + offset, -1)
        tl.store(out_ptr + (count * SIZE + offset).to(tl.int64) * out.column_stride, position, mask=offset < SIZE - 1)


@expand_groups_op.plan
def plan_expand_groups(groups: torch.Tensor, lengths: torch.Tensor, group_size: int, out: torch.Tensor) -> Launch:
    queries, k = groups.shape
    return Launch(
        expand_groups_kernel,
        queries,
        groups=free_width_matrix(groups),
        lengths=indices_group(lengths),
        k=k,
        out=free_width_matrix(out),
        SIZE=group_size,
        TILE=expand_tile(group_size),
        num_warps=EXPAND_WARPS,
    )
