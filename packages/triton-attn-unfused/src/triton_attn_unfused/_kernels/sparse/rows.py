"""Reading the rows that slots name.

A vector is held as a tuple of chunks, whose WIDTHS are powers of two. So 576 values need no padding to 1,024, and the
values of MLA are the first chunks of its keys. In a row format, a chunk is either whole groups of codes or the rope.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_fp8 import decode
from ..._runtime.device_pages import Pages, slot_offsets
from ..._runtime.device_row_formats import decode_groups, group_pointers, rope_start
from ..._runtime.device_scales import Scaling
from ..._runtime.row_formats import RowFormat
from ..vectors import load_vectors
from .slots import names_a_row


class RowCache(NamedTuple):
    ptr: Any
    head_stride: int
    dim_stride: int
    pages: Pages
    scaling: Scaling | None
    ROW: RowFormat | None
    DIM: int


@triton.jit
def load_chunks(vector_ptr, exists, stride, DIM: tl.constexpr, WIDTHS: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        chunks += (load_vectors(vector_ptr, exists, i * WIDTHS[0], stride, DIM, WIDTHS[i]),)
    return chunks


@triton.jit
def load_rows(cache, head_ptr, slot, WIDTHS: tl.constexpr):
    """What `decode_rows` takes: the chunks, with zeros for padding, and after them the scales of those in groups."""
    row_ptr, real = head_ptr + slot_offsets(slot, cache.pages), names_a_row(slot, cache.pages.num_slots)
    if cache.ROW is None:
        loaded = load_chunks(row_ptr, real, cache.dim_stride, cache.DIM, WIDTHS)
    else:
        GROUPS: tl.constexpr = WIDTHS[0] // cache.ROW.group
        chunks, scales = (), ()
        for i in tl.static_range(len(WIDTHS)):
            if i * WIDTHS[0] < cache.ROW.quantized:
                group = i * GROUPS + tl.arange(0, GROUPS)
                codes_ptr, scales_ptr = group_pointers(row_ptr, slot, cache.pages, group, cache.ROW)
                chunks += (tl.load(codes_ptr, mask=real[:, None, None], other=0),)
                scales += (tl.load(scales_ptr, mask=real[:, None], other=0),)
            else:
                chunks += (load_vectors(rope_start(row_ptr, cache.ROW), real, 0, 1, WIDTHS[i], WIDTHS[i]),)
        loaded = chunks + scales
    return loaded


@triton.jit
def decode_rows(cache, loaded, dtype: tl.constexpr, WIDTHS: tl.constexpr, E4M3: tl.constexpr):
    """The chunks in `dtype`. A scale for the whole cache is left to the caller, who can apply it to fewer numbers."""
    chunks = ()
    for i in tl.static_range(len(WIDTHS)):
        if cache.scaling is not None:
            chunks += (decode(loaded[i], cache.scaling.FORMAT).to(dtype),)
        elif cache.ROW is not None and i * WIDTHS[0] < cache.ROW.quantized:
            groups = decode_groups(loaded[i], loaded[len(WIDTHS) + i], cache.ROW, E4M3)
            chunks += (tl.reshape(groups, [groups.shape[0], groups.shape[1] * groups.shape[2]]),)
        else:
            chunks += (loaded[i],)
    return chunks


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
