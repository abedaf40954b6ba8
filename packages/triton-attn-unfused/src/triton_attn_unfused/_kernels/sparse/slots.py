"""Which slots a program attends to.

A query has one or two sources, each a cache with its own slots. Their columns are laid end to end, the second starting
at a whole tile, and that run is what is cut into splits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import Indices, load_entry, runtime_range
from ..._runtime.plan import Unspecialized
from ..cache_rows import is_real_slot
from .tiles import MAX_UNSCANNED_TILES, SCAN

_SCAN = tl.constexpr(SCAN)
UNSCANNED_TILES = tl.constexpr(MAX_UNSCANNED_TILES)


class Selection(NamedTuple):
    """A source's slots."""

    ptr: Any
    row_stride: Unspecialized
    head_stride: Unspecialized  # or None, if all key heads have the same slots
    column_stride: int
    k: Unspecialized
    start: Unspecialized  # in the run of all sources' columns
    counts: Indices | None
    queries_per_count: Unspecialized  # or None, if each has its own


@triton.jit
def slots_of(slots, query, kv_head):
    slots_ptr = slots.ptr + query * slots.row_stride
    if slots.head_stride is not None:
        slots_ptr += kv_head * slots.head_stride
    return slots_ptr


@triton.jit
def split_bounds(slots, split, split_keys):
    """The source's first column in a split, and the one past its last. The second is no greater if it has none."""
    return tl.maximum(split * split_keys - slots.start, 0), tl.minimum((split + 1) * split_keys - slots.start, slots.k)


@triton.jit
def load_count(slots, query):
    if slots.queries_per_count is not None:
        query = (query.to(tl.int32) // slots.queries_per_count).to(tl.int64)
    count = load_entry(slots.counts, query)
    return tl.minimum(tl.maximum(count, 0), slots.k).to(tl.int32)


@triton.jit
def probs_columns(sources, place):
    """For the tile at a place in the run, its first column of the probabilities and the end of its source's."""
    first, end = place, sources.main.slots.k
    if sources.COUNT > 1:
        is_extra = place >= sources.extra.slots.start
        first = tl.where(is_extra, place - sources.extra.slots.start + end, place)
        end = tl.where(is_extra, end + sources.extra.slots.k, end)
    return first, end


@triton.jit
def load_slot_tile(slots_ptr, stride, first, stop, KEYS: tl.constexpr):
    # A thread loads a slot for each row that it helps to read. From a scalar base, their offsets are constants.
    column, first_ptr = tl.arange(0, KEYS), slots_ptr + tl.cast(first, tl.int64) * stride
    return tl.load(first_ptr + column.to(tl.int64) * stride, mask=column < stop - first, other=-1)


@triton.jit
def end_of_real_slots(slots_ptr, stride, start, stop, num_slots):
    """From where a run of slots holds only padding, as it does for a context shorter than k."""
    end = start
    for first in runtime_range(start, stop, _SCAN):
        real = is_real_slot(load_slot_tile(slots_ptr, stride, first, stop, _SCAN), num_slots)
        end = tl.max(tl.where(real, first + tl.arange(1, _SCAN + 1), end))
    return end
