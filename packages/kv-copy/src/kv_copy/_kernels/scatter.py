"""`cache[slots[token]] = src[token]`, or its quotient by a scale in fp8, for one cache or two."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.device_chunks import Chunks, RowStrides, tile_chunks, word_offsets
from .._runtime.device_fp8 import encode_scaled
from .._runtime.device_functions import is_real, load_slots, slots_group, wait_for_earlier_kernels
from .._runtime.device_pages import Pages, slot_offsets
from .._runtime.device_scales import Scaling, head_scales, scaling_of
from .._runtime.plan import Launch, pointer
from .._runtime.scales import Scale
from .._scatter import scatter_kv_op, scatter_mla_op, scatter_op
from .copies import describe_copy
from .tiles import NUM_WARPS


class Write(NamedTuple):
    """A source and the cache that it goes to."""

    cache_ptr: Any
    first_word: int | None  # in a row of the cache, if the source does not fill it from the start
    pages: Pages
    cache_strides: RowStrides
    src_ptr: Any
    token_stride: int
    src_strides: RowStrides
    chunks: Chunks
    scaling: Scaling | None


@triton.jit
def _scatter_tile(tile, write, slots):
    token, head, chunk = tile_chunks(tile, write.chunks)
    # The source is read whatever the slot holds, so that neither load waits for the other.
    source = word_offsets(token * write.token_stride, head, chunk, write.src_strides, write.chunks)
    words = tl.load(write.src_ptr + source, mask=(token < slots.length)[:, None])
    slot = load_slots(slots, token)
    if write.scaling is not None:
        words = encode_scaled(words.to(tl.float32), head_scales(write.scaling, head), write.scaling.FORMAT)
    cache_ptr = write.cache_ptr
    if write.first_word is not None:
        cache_ptr += write.first_word
    target = word_offsets(slot_offsets(slot, write.pages), head, chunk, write.cache_strides, write.chunks)
    tl.store(cache_ptr + target, words, mask=is_real(slot, write.pages.num_slots, slots.skipped)[:, None])


@triton.jit
def scatter_kernel(write, slots, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _scatter_tile(tl.program_id(0), write, slots)


@triton.jit(do_not_specialize=["first_tiles"])
def scatter_pair_kernel(first, second, slots, first_tiles, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = tl.program_id(0)
    if tile < first_tiles:
        _scatter_tile(tile, first, slots)
    else:
        _scatter_tile(tile - first_tiles, second, slots)


def _plan_write(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    paged: bool,
    scale: Scale,
    cache_dtype: torch.dtype | None,
    first_column: int = 0,
) -> tuple[Write, int]:
    """A write, and its number of tiles."""
    copy = describe_copy(cache, src, paged, scale)
    write = Write(
        cache_ptr=pointer(cache, copy.cache_word),
        first_word=first_column * cache.stride(-1) * copy.words_per_element if first_column else None,
        pages=copy.pages,
        cache_strides=copy.cache_strides,
        src_ptr=pointer(src, copy.rows_word),
        token_stride=src.stride(0) * copy.words_per_element,
        src_strides=copy.rows_strides,
        chunks=copy.chunks,
        scaling=scaling_of(scale, cache, cache_dtype),
    )
    return write, copy.programs(slots.shape[0])


def _launch_pair(
    first: tuple[Write, int], second: tuple[Write, int], slots: torch.Tensor, skip_slot: int | None
) -> Launch:
    (first_write, first_tiles), (second_write, second_tiles) = first, second
    return Launch(
        scatter_pair_kernel,
        first_tiles + second_tiles,
        first=first_write,
        second=second_write,
        slots=slots_group(slots, skip_slot),
        first_tiles=first_tiles,
        num_warps=NUM_WARPS,
    )


@scatter_op.plan
def plan_scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    paged: bool,
    scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> Launch:
    write, tiles = _plan_write(cache, slots, src, paged, scale, cache_dtype)
    return Launch(scatter_kernel, tiles, write=write, slots=slots_group(slots, skip_slot), num_warps=NUM_WARPS)


@scatter_kv_op.plan
def plan_scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    paged: bool,
    k_scale: Scale,
    v_scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> Launch:
    keys = _plan_write(k_cache, slots, k, paged, k_scale, cache_dtype)
    values = _plan_write(v_cache, slots, v, paged, v_scale, cache_dtype)
    return _launch_pair(keys, values, slots, skip_slot)


@scatter_mla_op.plan
def plan_scatter_mla(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    paged: bool,
    scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> Launch:
    left = _plan_write(cache, slots, latent, paged, scale, cache_dtype)
    right = _plan_write(cache, slots, rope, paged, scale, cache_dtype, first_column=latent.shape[-1])
    return _launch_pair(left, right, slots, skip_slot)
