"""Reading the rows of a cache that slots name.

A vector is held as a tuple of chunks, whose WIDTHS are powers of two. So 576 values need no padding to 1,024, and the
values of MLA are the first chunks of its keys. In a row format, a chunk is either codes or the rope.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._caches import Stored
from .._runtime.device_fp8 import decode
from .._runtime.device_functions import is_real
from .._runtime.device_pages import Pages, pages_of, slot_offsets
from .._runtime.device_row_formats import decode_groups, formatted_pages, group_pointers, rope_start
from .._runtime.device_scales import Scaling, head_scales, scaling_of
from .._runtime.gpu import is_seen_aligned
from .._runtime.plan import pointer
from .._runtime.row_formats import RowFormat
from .vectors import load_vectors


class RowCache(NamedTuple):
    ptr: Any
    head_stride: int
    dim_stride: int
    pages: Pages
    scaling: Scaling | None
    ROW: RowFormat | None
    DIM: int


def row_cache(stored: Stored) -> RowCache:
    cache, paged, row = stored.cache, stored.paged, stored.row
    if row is not None:
        return RowCache(pointer(cache, tl.uint8), 0, 1, formatted_pages(cache, row, paged), None, row, stored.dim)
    return RowCache(
        ptr=pointer(cache, stored.fp8 and tl.uint8),
        head_stride=cache.stride(-2) if stored.kv_heads > 1 else 0,
        dim_stride=cache.stride(-1),
        pages=pages_of(cache, paged),
        scaling=scaling_of(stored.scale, cache, stored.fp8),
        ROW=None,
        DIM=stored.dim,
    )


def values_lie_in_keys(keys: Stored, values: Stored) -> bool:
    def layout(stored: Stored) -> tuple[Any, ...]:
        rows = row_cache(stored)
        return stored.fp8, rows.head_stride, rows.dim_stride, rows.pages.SLOT_STRIDE, rows.pages.PAGE_GAP

    return bool(
        layout(keys) == layout(values) and values.dim <= keys.dim and keys.cache.data_ptr() == values.cache.data_ptr()
    )


def moves_in_vectors(q: torch.Tensor, stored: Stored) -> bool:
    """Whether asynchronous copies, of 16 bytes each, can read these queries and this cache."""
    rows = row_cache(stored)
    starts = (q.data_ptr(), *q.stride()[:2], stored.cache.data_ptr(), rows.head_stride)
    is_contiguous = q.stride(2) == rows.dim_stride == 1
    return is_contiguous and all(map(is_seen_aligned, (*starts, rows.pages.SLOT_STRIDE, rows.pages.PAGE_GAP)))


@triton.jit
def is_real_slot(slot, num_slots):
    if slot.dtype == tl.int32 and num_slots.dtype == tl.int32:  # one comparison, in the busiest part of the loop
        real = slot.to(tl.uint32) < num_slots.to(tl.uint32)
    else:
        real = is_real(slot, num_slots)
    return real


@triton.jit
def chunk_zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`tl.zeros` refuses an item of a tuple as a size."""
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def load_chunks(vector_ptr, exists, stride, DIM: tl.constexpr, WIDTHS: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        chunks += (load_vectors(vector_ptr, exists, i * WIDTHS[0], stride, DIM, WIDTHS[i]),)
    return chunks


@triton.jit
def _load_codes(cache, row_ptr, slot, real, first, WIDTH: tl.constexpr):
    """A chunk of a row format, and its scales."""
    group = first // cache.ROW.group + tl.arange(0, (WIDTH + cache.ROW.group - 1) // cache.ROW.group)
    codes_ptr, scales_ptr = group_pointers(row_ptr, slot, cache.pages, group, cache.ROW)
    if cache.ROW.group > WIDTH:  # beside a cache of another format, which needs narrower chunks
        codes_ptr = row_ptr[:, None, None] + first + tl.arange(0, WIDTH)[None, None, :]
    return tl.load(codes_ptr, mask=real[:, None, None], other=0), tl.load(scales_ptr, mask=real[:, None], other=0)


@triton.jit
def load_rows(cache, head_ptr, slot, WIDTHS: tl.constexpr):
    """What `decode_rows` takes: the chunks, with zeros for padding, and after them the scales of those in groups."""
    row_ptr, real = head_ptr + slot_offsets(slot, cache.pages), is_real_slot(slot, cache.pages.num_slots)
    if cache.ROW is None:
        loaded = load_chunks(row_ptr, real, cache.dim_stride, cache.DIM, WIDTHS)
    else:
        chunks, scales = (), ()
        for i in tl.static_range(len(WIDTHS)):
            if i * WIDTHS[0] < cache.ROW.quantized:
                codes, code_scales = _load_codes(cache, row_ptr, slot, real, i * WIDTHS[0], WIDTHS[0])
                chunks, scales = chunks + (codes,), scales + (code_scales,)
            else:
                chunks += (load_vectors(rope_start(row_ptr, cache.ROW), real, 0, 1, WIDTHS[i], WIDTHS[i]),)
        loaded = chunks + scales
    return loaded


@triton.jit
def decode_rows(cache, loaded, dtype: tl.constexpr, WIDTHS: tl.constexpr, FORMAT: tl.constexpr):
    """The chunks in `dtype`. A scale for the whole cache is left to the caller, who can apply it to fewer numbers."""
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        if cache.scaling is not None:
            chunks += (decode(loaded[i], cache.scaling.FORMAT).to(dtype),)
        elif cache.ROW is not None and i * WIDTHS[0] < cache.ROW.quantized:
            groups = decode_groups(loaded[i], loaded[len(WIDTHS) + i], cache.ROW, FORMAT)
            chunks += (tl.reshape(groups, [groups.shape[0], groups.shape[1] * groups.shape[2]]),)
        else:
            chunks += (loaded[i],)
    return chunks


@triton.jit
def load_columns(cache, head_ptr, slot, first, dtype: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr):
    """One chunk of `decode_rows`, for a loop over chunks: the elements from `first`, which is a multiple of WIDTH."""
    row_ptr, real = head_ptr + slot_offsets(slot, cache.pages), is_real_slot(slot, cache.pages.num_slots)
    if cache.ROW is None:
        chunk = load_vectors(row_ptr, real, first, cache.dim_stride, cache.DIM, WIDTH)
        if cache.scaling is not None:
            chunk = decode(chunk, cache.scaling.FORMAT).to(dtype)
    elif first < cache.ROW.quantized:
        codes, scales = _load_codes(cache, row_ptr, slot, real, first, WIDTH)
        chunk = tl.reshape(decode_groups(codes, scales, cache.ROW, FORMAT), [slot.shape[0], WIDTH])
    else:
        chunk = load_vectors(rope_start(row_ptr, cache.ROW), real, 0, 1, cache.ROW.rope, WIDTH)
    return chunk


@triton.jit
def prefetch_rows(cache, head_ptr, slots_ptr, stride, first, stop, KEYS: tl.constexpr):
    """Start a tile's rows on their way to L2, on NVIDIA GPUs. Four threads share a row, and padding is clamped."""
    thread = tl.arange(0, 4 * KEYS)
    column = first + thread // 4
    slot = tl.load(slots_ptr + column.to(tl.int64) * stride, mask=column < stop, other=0)
    slot = tl.minimum(tl.maximum(slot, 0), cache.pages.num_slots - 1)
    STEP: tl.constexpr = (2 * cache.DIM if cache.ROW is None else cache.ROW.data_bytes) // 9  # a line, at the widest
    line_ptr = (head_ptr + slot_offsets(slot, cache.pages)).to(tl.pointer_type(tl.int8)) + thread % 4 * (2 * STEP)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; prefetch.global.L2 [$3]; mov.u32 $0, 0;",
        "=r,l,l,l", [line_ptr, line_ptr + STEP, line_ptr + 2 * STEP], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def scale_of(cache, kv_head):
    scale = 1.0
    if cache.scaling is not None:
        scale = cache.scaling.scale if cache.scaling.IS_FLOAT else head_scales(cache.scaling, kv_head)
    return scale
