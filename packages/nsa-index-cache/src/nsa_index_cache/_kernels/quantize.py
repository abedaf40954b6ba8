"""`scale = max(amax, 1e-4) / 448` and `value = x / scale` for each row, written to tensors or to a slot."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_fp8 import encode_quantized, fp8_format, row_amax, scale_for
from .._runtime.device_functions import unravel, wait_for_earlier_kernels
from .._runtime.fp8 import QUANTIZED_AMAX
from .._runtime.launch import Launch, ceil_div, merged_axes, strides_of
from .pages import locate_slots, page_arguments, tile_arguments

TILE_ELEMENTS = 2048  # on an H200, 4,096 take 5% longer for 16,384 keys, and 1,024 take 9% longer for 262,144
NUM_WARPS = 4


@triton.jit
def _load_columns(row_ptr, stride, exists, first, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr):
    column = (first + tl.arange(0, COLUMNS))[None, :]
    wanted = exists[:, None] & (column < HEAD_DIM)
    return tl.load(row_ptr[:, None] + column.to(tl.int64) * stride, mask=wanted, other=0).to(tl.float32)


@triton.jit
def _quantize_rows(
    row_ptr, stride, exists, values_ptr, values_stride, writes, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, AMAX: tl.constexpr, UE8M0: tl.constexpr,
):  # fmt: skip
    """Write each row's values and return its scale. What does not fit in one tile is read twice."""
    x = _load_columns(row_ptr, stride, exists, 0, HEAD_DIM, COLUMNS)
    amax = row_amax(x)
    for first in range(COLUMNS, HEAD_DIM, COLUMNS):
        amax = tl.maximum(amax, row_amax(_load_columns(row_ptr, stride, exists, first, HEAD_DIM, COLUMNS)))
    scale = scale_for(amax, AMAX, UE8M0)
    if values_ptr is not None:
        for first in range(0, HEAD_DIM, COLUMNS):
            if HEAD_DIM > COLUMNS:
                x = _load_columns(row_ptr, stride, exists, first, HEAD_DIM, COLUMNS)
            column = (first + tl.arange(0, COLUMNS))[None, :]
            target_ptr = values_ptr[:, None] + column.to(tl.int64) * values_stride
            values = encode_quantized(x, scale, FORMAT, UE8M0)
            tl.store(target_ptr, values, mask=writes[:, None] & (column < HEAD_DIM))
    return scale


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x_ptr, values_ptr, scales_ptr, rows, axis_sizes, x_strides, values_strides, scales_strides, x_stride, values_stride,
    HEAD_DIM: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr, AMAX: tl.constexpr,
    UE8M0: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    if values_ptr is not None:
        values_ptr += unravel(row, axis_sizes, values_strides)
    scale = _quantize_rows(
        x_ptr + unravel(row, axis_sizes, x_strides), x_stride, row < rows, values_ptr, values_stride, row < rows,
        HEAD_DIM, COLUMNS, FORMAT, AMAX, UE8M0,
    )  # fmt: skip
    if scales_ptr is not None:
        tl.store(scales_ptr + unravel(row, axis_sizes, scales_strides), scale, mask=row < rows)


@triton.jit(do_not_specialize=["tokens", "num_pages", "skip_slot"])
def quantize_store_kernel(
    cache_ptr, slots_ptr, keys_ptr, tokens, num_pages, skip_slot, slots_stride, keys_strides,
    PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, AMAX: tl.constexpr, UE8M0: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(slots_ptr + token * slots_stride, mask=token < tokens, other=-1)
    key_ptr, scale_ptr, real = locate_slots(cache_ptr, slot, num_pages, skip_slot, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)
    scale = _quantize_rows(
        keys_ptr + token * keys_strides[0], keys_strides[1], token < tokens, key_ptr, 1, real,
        HEAD_DIM, COLUMNS, FORMAT, AMAX, UE8M0,
    )  # fmt: skip
    tl.store(scale_ptr, scale, mask=real)


def _format_arguments(ue8m0: bool, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    return {"FORMAT": fp8_format(dtype, device), "AMAX": QUANTIZED_AMAX[dtype], "UE8M0": ue8m0, "num_warps": NUM_WARPS}


def plan_quantize(x: torch.Tensor, ue8m0: bool, dtype: torch.dtype, out: Sequence[torch.Tensor | None]) -> Launch:
    rows, tile = x.shape[:-1].numel(), tile_arguments(x.shape[-1], TILE_ELEMENTS)
    values_strides, scales_strides = strides_of(out[0], x.ndim), strides_of(out[1], x.ndim - 1)
    axes = merged_axes(x.shape[:-1], x.stride(), values_strides, scales_strides)
    return Launch(
        quantize_kernel,
        ceil_div(rows, tile["TOKENS"]),
        view_as={"values_ptr": tl.uint8},
        rows=rows,
        axis_sizes=axes[0],
        x_strides=axes[1],
        values_strides=axes[2],
        scales_strides=axes[3],
        x_stride=x.stride(-1),
        values_stride=values_strides[-1],
        **tile,
        **_format_arguments(ue8m0, dtype, x.device),
    )


def plan_quantize_store(
    cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, ue8m0: bool, dtype: torch.dtype, skip_slot: int | None
) -> Launch:
    layout = page_arguments(cache, keys.shape[1], TILE_ELEMENTS)
    return Launch(
        quantize_store_kernel,
        ceil_div(len(slots), layout["TOKENS"]),
        tokens=len(slots),
        skip_slot=slot_to_skip(skip_slot),
        slots_stride=slots.stride(0),
        keys_strides=keys.stride(),
        **layout,
        **_format_arguments(ue8m0, dtype, cache.device),
    )
