"""Finding and decoding the parts of a row in one of `row_formats`, which is `ROW` here. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

from . import row_formats
from .device_fp4 import decode_fp4
from .device_fp8 import decode
from .device_functions import rounded_to
from .device_pages import Pages, pages_of, pages_with, unsigned
from .row_formats import RowFormat

FLOAT32, E8M0, E4M3 = map(tl.constexpr, (row_formats.FLOAT32, row_formats.E8M0, row_formats.E4M3))


def formatted_pages(cache: torch.Tensor, row: RowFormat, paged: bool) -> Pages:
    """Where each row's codes start."""
    if row.split:
        return pages_with(cache.shape[0], cache.stride(0), cache.shape[1], row.data_bytes)
    return pages_of(cache, paged)


@triton.jit
def scales_start(row_ptr, slot, pages, ROW: tl.constexpr):
    if ROW.split:
        place = (unsigned(slot) % pages.PAGE_SIZE).to(tl.int64)
        start_ptr = row_ptr + (pages.PAGE_SIZE * ROW.data_bytes - place * (ROW.data_bytes - ROW.scale_bytes))
    else:
        start_ptr = row_ptr + ROW.code_bytes
    return start_ptr


@triton.jit
def rope_start(row_ptr, ROW: tl.constexpr):
    return (row_ptr + ROW.rope_start).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def group_pointers(row_ptr, slot, pages, group, ROW: tl.constexpr, RUN: tl.constexpr = 16):
    """To some groups' codes, `[rows, groups, bytes]`, of which a thread takes at most RUN; and to their scales."""
    BYTES: tl.constexpr = ROW.group * ROW.code_bits // 8
    scales_ptr = scales_start(row_ptr, slot, pages, ROW)
    if ROW.scale == FLOAT32:
        scales_ptr = scales_ptr.to(tl.pointer_type(tl.float32))
    byte = group[None, :, None] * BYTES + tl.arange(0, BYTES)[None, None, :]
    codes_ptr = tl.max_contiguous(row_ptr[:, None, None] + byte, (1, 1, RUN if RUN < BYTES else BYTES))
    return codes_ptr, scales_ptr[:, None] + group[None, :]


@triton.jit
def decode_scales(stored, ROW: tl.constexpr, FORMAT: tl.constexpr):
    """`FORMAT` is e4m3's, from `fp8_format`."""
    if ROW.scale == E8M0:
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif ROW.scale == E4M3:
        scales = decode(stored, FORMAT)
    else:
        scales = stored
    return scales


@triton.jit
def decode_groups(codes, scales, ROW: tl.constexpr, FORMAT: tl.constexpr):
    """What `group_pointers` point to, as bfloat16 `[rows, groups, values]`."""
    if ROW.code_bits == 4:
        values = tl.interleave(decode_fp4(codes.to(tl.int32)), decode_fp4(codes.to(tl.int32) >> 4))
    else:
        values = decode(codes, FORMAT)
    return rounded_to(values * decode_scales(scales, ROW, FORMAT)[:, :, None], tl.bfloat16)
