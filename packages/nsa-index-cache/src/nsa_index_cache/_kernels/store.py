"""Copy each token's key and scale to its slot."""

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div, strides_of
from .pages import locate_slots, page_arguments

TILE_BYTES = 2048  # on an H100, 4,096 take 13% longer for 64 tokens and no less for many
NUM_WARPS = 4


@triton.jit(do_not_specialize=["tokens", "num_pages", "skip_slot"])
def index_store_kernel(
    cache_ptr, slots_ptr, keys_ptr, scales_ptr, tokens, num_pages, skip_slot, slots_stride, keys_strides, scales_stride,
    PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    exists = token < tokens
    # The sources are read whatever the slot holds, and before any store, so that the loads overlap.
    if scales_ptr is not None:
        scale = tl.load(scales_ptr + token * scales_stride, mask=exists)
    slot = tl.load(slots_ptr + token * slots_stride, mask=exists, other=-1)
    key_ptr, scale_ptr, real = locate_slots(cache_ptr, slot, num_pages, skip_slot, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)

    if keys_ptr is not None:
        for first in range(0, HEAD_DIM, COLUMNS):
            column = (first + tl.arange(0, COLUMNS))[None, :]
            source = token[:, None] * keys_strides[0] + column.to(tl.int64) * keys_strides[1]
            key = tl.load(keys_ptr + source, mask=exists[:, None] & (column < HEAD_DIM))
            tl.store(key_ptr[:, None] + column, key, mask=real[:, None] & (column < HEAD_DIM))
    if scales_ptr is not None:
        tl.store(scale_ptr, scale, mask=real)


def plan_store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
    head_dim: int,
    skip_slot: int | None,
) -> Launch:
    layout = page_arguments(cache, head_dim, TILE_BYTES)
    return Launch(
        index_store_kernel,
        ceil_div(len(slots), layout["TOKENS"]),
        view_as={"keys_ptr": tl.uint8},
        tokens=len(slots),
        skip_slot=slot_to_skip(skip_slot),
        slots_stride=slots.stride(0),
        keys_strides=strides_of(keys, 2),
        scales_stride=strides_of(scales, 1)[0],
        num_warps=NUM_WARPS,
        **layout,
    )
