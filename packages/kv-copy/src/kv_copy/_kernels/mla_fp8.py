"""Quantise tokens into 656-byte MLA rows, and read them back as bfloat16."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime import mla_row
from .._runtime.checks import slot_to_skip
from .._runtime.device_fp8 import decode, encode_quantized, fp8_format, row_amax, scale_for
from .._runtime.device_functions import is_real, rounded_to, unravel, wait_for_earlier_kernels
from .._runtime.fp8 import QUANTIZED_AMAX
from .._runtime.launch import Launch, ceil_div, merged_axes
from .pieces import slot_arguments, slot_offsets

TOKENS = 4  # on an H100, 8 take 14% longer for 64 tokens and no less for many
NUM_WARPS = 4

LATENT_DIM, ROPE_DIM = tl.constexpr(mla_row.LATENT_DIM), tl.constexpr(mla_row.ROPE_DIM)
GROUPS, GROUP_DIM = tl.constexpr(mla_row.GROUPS), tl.constexpr(mla_row.GROUP_DIM)
SCALES_START, ROPE_START = tl.constexpr(mla_row.SCALES_START), tl.constexpr(mla_row.ROPE_START)
AMAX = tl.constexpr(QUANTIZED_AMAX[torch.float8_e4m3fn])


@triton.jit
def _tile_tokens(TOKENS: tl.constexpr):
    """The token and group of each of a tile's groups, and its tokens once each."""
    first, index = tl.program_id(0).to(tl.int64) * TOKENS, tl.arange(0, TOKENS * GROUPS)
    return first + index // GROUPS, index % GROUPS, first + tl.arange(0, TOKENS)


@triton.jit
def _group_pointers(row_ptr, group):
    """Pointers to each group's first value, and to its scale."""
    return row_ptr + group * GROUP_DIM, (row_ptr + SCALES_START).to(tl.pointer_type(tl.float32)) + group


@triton.jit
def _rope_pointers(row_ptr):
    return (row_ptr + ROPE_START).to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, ROPE_DIM)[None, :]


@triton.jit(do_not_specialize=["tokens", "num_slots", "skip_slot"])
def scatter_mla_fp8_kernel(
    cache_ptr, slots_ptr, latent_ptr, rope_ptr, tokens, num_slots, skip_slot, slots_stride, cache_strides,
    latent_strides, rope_strides, PAGE_SIZE: tl.constexpr, FORMAT: tl.constexpr, UE8M0: tl.constexpr,
    TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, group, rope_token = _tile_tokens(TOKENS)
    column = (group * GROUP_DIM)[:, None] + tl.arange(0, GROUP_DIM).to(tl.int64)[None, :]
    rope_column = tl.arange(0, ROPE_DIM).to(tl.int64)[None, :]
    # Everything is read before anything is written, so that the loads overlap.
    source = token[:, None] * latent_strides[0] + column * latent_strides[1]
    latent = tl.load(latent_ptr + source, mask=(token < tokens)[:, None]).to(tl.float32)
    rope_source = rope_token[:, None] * rope_strides[0] + rope_column * rope_strides[1]
    rope = tl.load(rope_ptr + rope_source, mask=(rope_token < tokens)[:, None])
    slot = tl.load(slots_ptr + token * slots_stride, mask=token < tokens, other=-1)
    rope_slot = tl.load(slots_ptr + rope_token * slots_stride, mask=rope_token < tokens, other=-1)

    scale = scale_for(row_amax(latent), AMAX, UE8M0)
    real = is_real(slot, num_slots, skip_slot)
    values_ptr, scale_ptr = _group_pointers(cache_ptr + slot_offsets(slot, cache_strides, PAGE_SIZE), group)
    values_ptr = values_ptr[:, None] + tl.arange(0, GROUP_DIM)[None, :]
    tl.store(values_ptr, encode_quantized(latent, scale, FORMAT, UE8M0), mask=real[:, None])
    tl.store(scale_ptr, scale, mask=real)
    if rope.dtype != tl.bfloat16:
        rope = rounded_to(rope.to(tl.float32), tl.bfloat16)
    rope_target_ptr = _rope_pointers(cache_ptr + slot_offsets(rope_slot, cache_strides, PAGE_SIZE))
    tl.store(rope_target_ptr, rope, mask=is_real(rope_slot, num_slots, skip_slot)[:, None])


@triton.jit(do_not_specialize=["tokens", "num_slots"])
def gather_mla_fp8_kernel(
    cache_ptr, slots_ptr, out_ptr, tokens, num_slots, axis_sizes, slots_strides, token_strides, column_stride,
    cache_strides, PAGE_SIZE: tl.constexpr, FORMAT: tl.constexpr, TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, group, rope_token = _tile_tokens(TOKENS)
    slot = tl.load(slots_ptr + unravel(token, axis_sizes, slots_strides), mask=token < tokens, other=-1)
    rope_slot = tl.load(slots_ptr + unravel(rope_token, axis_sizes, slots_strides), mask=rope_token < tokens, other=-1)

    real = is_real(slot, num_slots, -1)
    values_ptr, scale_ptr = _group_pointers(cache_ptr + slot_offsets(slot, cache_strides, PAGE_SIZE), group)
    # A thread reads as many values as it writes at once, or they would pass through shared memory.
    values_ptr = tl.max_contiguous(values_ptr[:, None] + tl.arange(0, GROUP_DIM)[None, :], (1, 8))
    codes = tl.load(values_ptr, mask=real[:, None], other=0)
    scale = tl.load(scale_ptr, mask=real, other=0)
    rope_source_ptr = _rope_pointers(cache_ptr + slot_offsets(rope_slot, cache_strides, PAGE_SIZE))
    rope = tl.load(rope_source_ptr, mask=is_real(rope_slot, num_slots, -1)[:, None], other=0)

    column = (group * GROUP_DIM)[:, None] + tl.arange(0, GROUP_DIM).to(tl.int64)[None, :]
    target = unravel(token, axis_sizes, token_strides)[:, None] + column * column_stride
    latent = rounded_to(decode(codes, FORMAT) * scale[:, None], tl.bfloat16)
    tl.store(out_ptr + target, latent, mask=(token < tokens)[:, None])
    rope_column = LATENT_DIM + tl.arange(0, ROPE_DIM).to(tl.int64)[None, :]
    rope_target = unravel(rope_token, axis_sizes, token_strides)[:, None] + rope_column * column_stride
    tl.store(out_ptr + rope_target, rope, mask=(rope_token < tokens)[:, None])


def _common_arguments(cache: torch.Tensor, paged: bool) -> dict[str, Any]:
    return slot_arguments(cache, paged) | {
        "view_as": {"cache_ptr": tl.uint8},
        "cache_strides": (cache.stride(0), cache.stride(1) if paged else 0),
        "FORMAT": fp8_format(torch.float8_e4m3fn, cache.device),
        "TOKENS": TOKENS,
        "num_warps": NUM_WARPS,
    }


def plan_scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    paged: bool,
    ue8m0: bool,
    skip_slot: int | None,
) -> Launch:
    return Launch(
        scatter_mla_fp8_kernel,
        ceil_div(len(slots), TOKENS),
        tokens=len(slots),
        skip_slot=slot_to_skip(skip_slot),
        slots_stride=slots.stride(0),
        latent_strides=(latent.stride(0), latent.stride(-1)),
        rope_strides=(rope.stride(0), rope.stride(-1)),
        UE8M0=ue8m0,
        **_common_arguments(cache, paged),
    )


def plan_gather_mla_fp8(cache: torch.Tensor, slots: torch.Tensor, paged: bool, out: torch.Tensor) -> Launch:
    sizes, slots_strides, token_strides = merged_axes(slots.shape, slots.stride(), out.stride())
    return Launch(
        gather_mla_fp8_kernel,
        ceil_div(slots.numel(), TOKENS),
        tokens=slots.numel(),
        axis_sizes=sizes,
        slots_strides=slots_strides,
        token_strides=token_strides,
        column_stride=out.stride(-1),
        **_common_arguments(cache, paged),
    )
