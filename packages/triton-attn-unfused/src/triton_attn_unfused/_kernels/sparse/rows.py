"""Reading a query's slots, and the rows that they name.

A vector is held as a tuple of chunks, whose WIDTHS are powers of two. So 576 values need no padding to 1,024, and the
values of MLA are the first chunks of its keys. FORMAT is None, or says that the rows are the 656-byte fp8 ones.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import mla_row
from ..._runtime.device_fp8 import decode
from ..._runtime.device_functions import is_real, rounded_to
from ..._runtime.plan import Unspecialized
from ..vectors import load_vectors

_GROUP_DIM = tl.constexpr(mla_row.GROUP_DIM)
_SCALES_START, _ROPE_START = tl.constexpr(mla_row.SCALES_START), tl.constexpr(mla_row.ROPE_START)
_SCAN = tl.constexpr(1024)
SCANNED_TILES = tl.constexpr(4)  # a split of no more is over too soon for a look ahead at its padding to pay


class RowCache(NamedTuple):
    ptr: Any
    head_stride: int
    dim_stride: int
    SLOT_STRIDE: int  # as a constant, it makes a row's address one instruction instead of seven
    DIM: int


class Selection(NamedTuple):
    """The slots that each query attends to."""

    ptr: Any
    row_stride: Unspecialized
    column_stride: int
    k: Unspecialized
    num_slots: Unspecialized  # in the caches


@triton.jit
def load_slots(slots_ptr, stride, first, stop, KEYS: tl.constexpr):
    # A thread loads a slot for each row that it helps to read. From a scalar base, their offsets are constants.
    column, first_ptr = tl.arange(0, KEYS), slots_ptr + tl.cast(first, tl.int64) * stride
    return tl.load(first_ptr + column.to(tl.int64) * stride, mask=column < stop - first, other=-1)


@triton.jit
def names_a_row(slot, num_slots):
    if slot.dtype == tl.int32 and num_slots.dtype == tl.int32:  # one comparison, in the busiest part of the loop
        real = slot.to(tl.uint32) < num_slots.to(tl.uint32)
    else:
        real = is_real(slot, num_slots, -1)
    return real


@triton.jit
def end_of_real_slots(slots_ptr, stride, start, stop, num_slots):
    """From where a run of slots holds only padding, as it does for a context shorter than k."""
    end = start
    while start < stop:
        real = names_a_row(load_slots(slots_ptr, stride, start, stop, _SCAN), num_slots)
        end = tl.max(tl.where(real, start + tl.arange(1, _SCAN + 1), end))
        start += _SCAN
    return end


@triton.jit
def load_chunks(vector_ptr, exists, stride, DIM: tl.constexpr, WIDTHS: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        chunks += (load_vectors(vector_ptr, exists, i * WIDTHS[0], stride, DIM, WIDTHS[i]),)
    return chunks


@triton.jit
def load_rows(cache, head_ptr, slot, num_slots, WIDTHS: tl.constexpr, FORMAT: tl.constexpr):
    """What `decode_rows` takes: the chunks, with zeros for padding, and after them the scales of those in fp8."""
    row_ptr, real = head_ptr + slot.to(tl.int64) * cache.SLOT_STRIDE, names_a_row(slot, num_slots)
    if FORMAT is None:
        loaded = load_chunks(row_ptr, real, cache.dim_stride, cache.DIM, WIDTHS)
    else:
        chunks, scales = (), ()
        for i in tl.static_range(len(WIDTHS)):
            if i * _GROUP_DIM < _SCALES_START:
                chunks += (load_vectors(row_ptr, real, i * _GROUP_DIM, 1, _SCALES_START, _GROUP_DIM),)
                scales += (tl.load((row_ptr + _SCALES_START).to(tl.pointer_type(tl.float32)) + i, mask=real, other=0),)
            else:
                rope_ptr = (row_ptr + _ROPE_START).to(tl.pointer_type(tl.bfloat16))
                chunks += (load_vectors(rope_ptr, real, 0, 1, WIDTHS[i], WIDTHS[i]),)
        loaded = chunks + scales
    return loaded


@triton.jit
def decode_rows(loaded, WIDTHS: tl.constexpr, FORMAT: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        if FORMAT is not None and i * _GROUP_DIM < _SCALES_START:
            chunks += (rounded_to(decode(loaded[i], FORMAT) * loaded[len(WIDTHS) + i][:, None], tl.bfloat16),)
        else:
            chunks += (loaded[i],)
    return chunks


@triton.jit
def prefetch_rows(cache, head_ptr, slots, slots_ptr, first, stop, KEYS: tl.constexpr, ROW_BYTES: tl.constexpr):
    """Start a tile's rows on their way to L2, on NVIDIA GPUs. Four threads share a row, and padding is clamped."""
    thread = tl.arange(0, 4 * KEYS)
    column = first + thread // 4
    slot = tl.load(slots_ptr + column.to(tl.int64) * slots.column_stride, mask=column < stop, other=0)
    slot = tl.minimum(tl.maximum(slot, 0), slots.num_slots - 1)
    STEP: tl.constexpr = ROW_BYTES // 9  # a line of L2 for the widest row
    line_ptr = (head_ptr + slot.to(tl.int64) * cache.SLOT_STRIDE).to(tl.pointer_type(tl.int8)) + thread % 4 * (2 * STEP)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; prefetch.global.L2 [$3]; mov.u32 $0, 0;",
        "=r,l,l,l", [line_ptr, line_ptr + STEP, line_ptr + 2 * STEP], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
