"""Quantise tokens into the rows of an MLA cache, and read them back as bfloat16.

A tile is `[tokens, groups, values]`. It spans 512 values, so in a format that quantises fewer its last group is masked.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._mla_fp8 import gather_mla_fp8_op, scatter_mla_fp8_op
from .._runtime.device_axes import merged_axes, unravel
from .._runtime.device_fp4 import encode_fp4
from .._runtime.device_fp8 import decode, encode, encode_quantized, fp8_format, row_amax, scale_for
from .._runtime.device_functions import is_real, load_slots, rounded_to, slots_group, wait_for_earlier_kernels
from .._runtime.device_pages import slot_offsets
from .._runtime.device_row_formats import E8M0, decode_groups, formatted_pages, group_pointers, rope_start, scales_start
from .._runtime.fp4 import FP4_MAX, MIN_FP4_SCALE
from .._runtime.fp8 import QUANTIZED_AMAX
from .._runtime.plan import Launch, pointer
from .._runtime.row_formats import FORMATS, LATENT_DIM
from .._runtime.sizes import ceil_div
from .tiles import MLA_FP8_TOKENS, NUM_WARPS

_SPAN, _TOKENS = tl.constexpr(LATENT_DIM), tl.constexpr(MLA_FP8_TOKENS)
_FP8_MAX, _FP4_MAX = tl.constexpr(QUANTIZED_AMAX[torch.float8_e4m3fn]), tl.constexpr(FP4_MAX)
_MIN_FP4_SCALE = tl.constexpr(MIN_FP4_SCALE)


class Source(NamedTuple):
    """A matrix that gives each row its values from START up to STOP."""

    ptr: Any
    row_stride: int
    column_stride: int
    START: int
    STOP: int


@triton.jit
def _tile(ROW: tl.constexpr):
    """Its tokens, its groups, and the column of each of their values."""
    token, group = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS), tl.arange(0, _SPAN // ROW.group)
    return token, group, group[None, :, None] * ROW.group + tl.arange(0, ROW.group)[None, None, :]


@triton.jit
def _with_source(values, source, token, tokens, column):
    inside = (column >= source.START) & (column < source.STOP)
    offset = token * source.row_stride + (column - source.START).to(tl.int64) * source.column_stride
    loaded = tl.load(source.ptr + offset, mask=(token < tokens) & inside)
    if loaded.dtype != values.dtype:
        loaded = rounded_to(loaded.to(tl.float32), values.dtype)
    return tl.where(inside, loaded, values)


@triton.jit
def _load_values(sources, token, tokens, column, FIRST: tl.constexpr, END: tl.constexpr, dtype: tl.constexpr):
    """Of columns that lie from FIRST up to END, with zeros where no source has them."""
    values = tl.zeros((token + column).shape, dtype)
    for i in tl.static_range(len(sources)):
        if sources[i].START < END and sources[i].STOP > FIRST:
            values = _with_source(values, sources[i], token, tokens, column)
    return values


@triton.jit
def scatter_mla_fp8_kernel(
    cache_ptr, pages, slots, sources, min_scale, ROW: tl.constexpr, FORMAT: tl.constexpr, UE8M0: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, group, column = _tile(ROW)
    # Everything is read before anything is written, so that the loads overlap.
    x = _load_values(sources, token[:, None, None], slots.length, column, 0, ROW.quantized, tl.float32)
    if ROW.rope:
        rope_column = tl.arange(0, ROW.rope)[None, :]
        rope = _load_values(
            sources, token[:, None], slots.length, ROW.quantized + rope_column, ROW.quantized, ROW.dim, tl.bfloat16
        )
    slot = load_slots(slots, token)

    scales = scale_for(row_amax(x) if min_scale is None else row_amax(x, 0.0), _FP8_MAX, UE8M0, min_scale)
    row_ptr, real = cache_ptr + slot_offsets(slot, pages), is_real(slot, pages.num_slots, slots.skipped)[:, None]
    codes_ptr, scales_ptr = group_pointers(row_ptr, slot, pages, group, ROW)
    is_quantized = group[None, :] < ROW.quantized // ROW.group
    tl.store(codes_ptr, encode_quantized(x, scales, FORMAT, UE8M0), mask=(real & is_quantized)[:, :, None])
    if ROW.scale == E8M0:
        scales = tl.where(is_quantized, scales.to(tl.int32, bitcast=True) >> 23, 0).to(tl.uint8)
    tl.store(scales_ptr, scales, mask=real)
    if ROW.rope:
        tl.store(rope_start(row_ptr, ROW)[:, None] + rope_column, rope, mask=real)


@triton.jit
def scatter_mla_fp4_kernel(
    cache_ptr, pages, slots, sources, min_scale, ROW: tl.constexpr, FORMAT: tl.constexpr, OVERLAP: tl.constexpr
):
    """Arithmetic bounds this one. So each thread takes a whole group of 16, in halves, and computes its scale once."""
    wait_for_earlier_kernels(OVERLAP)
    GROUPS: tl.constexpr = _SPAN // ROW.group
    index = tl.arange(0, _TOKENS * GROUPS)
    token, group = tl.program_id(0).to(tl.int64) * _TOKENS + index // GROUPS, index % GROUPS
    column = group[:, None] * ROW.group + tl.arange(0, 8)[None, :]
    low = _load_values(sources, token[:, None], slots.length, column, 0, _SPAN, tl.float32)
    high = _load_values(sources, token[:, None], slots.length, column + 8, 0, _SPAN, tl.float32)
    slot = load_slots(slots, token)

    # e2m1 has no NaN, so the scale carries it. As an integer, NaN is the largest magnitude.
    sizes = tl.maximum(tl.abs(low), tl.abs(high), tl.PropagateNan.ALL)
    amax = tl.max(sizes.to(tl.uint32, bitcast=True), 1).to(tl.float32, bitcast=True)
    least = _MIN_FP4_SCALE if min_scale is None else tl.maximum(min_scale, _MIN_FP4_SCALE)
    stored = encode(tl.maximum(amax * (1 / _FP4_MAX), least, tl.PropagateNan.ALL), FORMAT)
    words = tl.join(encode_fp4(low, decode(stored, FORMAT)), encode_fp4(high, decode(stored, FORMAT)))
    row_ptr, real = cache_ptr + slot_offsets(slot, pages), is_real(slot, pages.num_slots, slots.skipped)
    words_ptr = (row_ptr.to(tl.pointer_type(tl.int32)) + 2 * group)[:, None] + tl.arange(0, 2)[None, :]
    tl.store(words_ptr, words, mask=real[:, None])
    tl.store(scales_start(row_ptr, slot, pages, ROW) + group, stored, mask=real)


@triton.jit(do_not_specialize=["slots_ptr", "tokens"])
def gather_mla_fp8_kernel(
    cache_ptr, pages, slots_ptr, slots_axes, out_ptr, out_axes, column_stride, tokens, ROW: tl.constexpr,
    FORMAT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, group, column = _tile(ROW)
    slot = tl.load(slots_ptr + unravel(token, slots_axes), mask=token < tokens, other=-1)
    row_ptr, real = cache_ptr + slot_offsets(slot, pages), is_real(slot, pages.num_slots)[:, None]
    # A thread reads the 8 values that it writes at once, or they would pass through shared memory.
    codes_ptr, scales_ptr = group_pointers(row_ptr, slot, pages, group, ROW, RUN=ROW.code_bits)
    codes = tl.load(codes_ptr, mask=real[:, :, None], other=0)
    scales = tl.load(scales_ptr, mask=real, other=0)
    if ROW.rope:
        rope_column = tl.arange(0, ROW.rope)[None, :]
        rope = tl.load(rope_start(row_ptr, ROW)[:, None] + rope_column, mask=real, other=0)

    target_ptr, exists = (out_ptr + unravel(token, out_axes))[:, None], (token < tokens)[:, None]
    values, is_stored = decode_groups(codes, scales, ROW, FORMAT), exists[:, :, None] & (column < ROW.quantized)
    tl.store(target_ptr[:, :, None] + column.to(tl.int64) * column_stride, values, mask=is_stored)
    if ROW.rope:
        tl.store(target_ptr + (ROW.quantized + rope_column).to(tl.int64) * column_stride, rope, mask=exists)


@scatter_mla_fp8_op.plan
def plan_scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    paged: bool,
    format: str,
    ue8m0: bool,
    min_scale: float | None,
    skip_slot: int | None,
) -> Launch:
    row = FORMATS[format]
    is_fp4, rounds_up = row.code_bits == 4, ue8m0 or row.scale == E8M0.value
    return Launch(
        scatter_mla_fp4_kernel if is_fp4 else scatter_mla_fp8_kernel,
        ceil_div(slots.shape[0], MLA_FP8_TOKENS),
        cache_ptr=pointer(cache, tl.uint8),
        pages=formatted_pages(cache, row, paged),
        slots=slots_group(slots, skip_slot),
        sources=tuple(
            Source(part, part.stride(0), part.stride(-1), start, start + part.shape[-1])
            for part, start in ((latent, 0), (rope, latent.shape[-1]))
            if part is not None and part.shape[-1]
        ),
        min_scale=min_scale,
        ROW=row,
        FORMAT=fp8_format(torch.float8_e4m3fn, cache.device),
        num_warps=NUM_WARPS,
        **({} if is_fp4 else {"UE8M0": rounds_up}),
    )


@gather_mla_fp8_op.plan
def plan_gather_mla_fp8(
    cache: torch.Tensor, slots: torch.Tensor, paged: bool, format: str, out: torch.Tensor
) -> Launch:
    slots_axes, out_axes = merged_axes(slots.shape, slots.stride(), out.stride())
    return Launch(
        gather_mla_fp8_kernel,
        ceil_div(slots.numel(), MLA_FP8_TOKENS),
        cache_ptr=pointer(cache, tl.uint8),
        pages=formatted_pages(cache, FORMATS[format], paged),
        slots_ptr=slots,
        slots_axes=slots_axes,
        out_ptr=out,
        out_axes=out_axes,
        column_stride=out.stride(-1),
        tokens=slots.numel(),
        ROW=FORMATS[format],
        FORMAT=fp8_format(torch.float8_e4m3fn, cache.device),
        num_warps=NUM_WARPS,
    )
