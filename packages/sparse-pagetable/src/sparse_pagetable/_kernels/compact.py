"""`out[query, rank] = slots[query, j]`, where `rank` counts the valid slots before j. The rest is -1."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, strides_of

TILE = 2048
NUM_WARPS = 8
NARROW_K = 128


@triton.jit(do_not_specialize=["queries"])
def compact_kernel(
    slots_ptr, out_ptr, counts_ptr, queries, k, slots_strides, out_strides, counts_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    count, first = tl.zeros((ROWS, 1), tl.int32), 0
    while first < k:
        column = first + tl.arange(0, COLUMNS)[None, :]
        exists = (query < queries) & (column < k)
        source = query * slots_strides[0] + column.to(tl.int64) * slots_strides[1]
        slot = tl.load(slots_ptr + source, mask=exists, other=-1)
        valid = (slot >= 0).to(tl.int32)
        if out_ptr is not None:
            # Padding fills the row from its end, so each place is written once, with no need to know the count.
            rank = count + tl.cumsum(valid, 1) - valid
            place = tl.where(slot >= 0, rank, k - 1 - (column - rank))
            target = query * out_strides[0] + place.to(tl.int64) * out_strides[1]
            tl.store(out_ptr + target, tl.maximum(slot, -1), mask=exists)
        count += tl.sum(valid, 1, keep_dims=True)
        first += COLUMNS
    if counts_ptr is not None:
        tl.store(counts_ptr + query * counts_stride, count, mask=query < queries)


def plan_compact(slots: torch.Tensor, out: Sequence[torch.Tensor | None]) -> Launch:
    queries, k = slots.shape
    columns = NARROW_K if k <= NARROW_K else TILE
    return Launch(
        compact_kernel,
        ceil_div(queries, TILE // columns),
        queries=queries,
        k=k,
        slots_strides=slots.stride(),
        out_strides=strides_of(out[0], 2),
        counts_stride=strides_of(out[1], 1)[0],
        ROWS=TILE // columns,
        COLUMNS=columns,
        num_warps=NUM_WARPS,
    )
