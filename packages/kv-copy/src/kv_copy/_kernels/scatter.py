"""`cache[slots[token]] = src[token]`, or its quotient by a scale in fp8, for one cache or two."""

from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_fp8 import encode_scaled
from .._runtime.device_functions import is_real, wait_for_earlier_kernels
from .._runtime.launch import Launch
from .._runtime.memory import Launcher
from .._scales import Scale
from . import pieces
from .pieces import Cut, cache_offsets, cut_rows, slot_arguments, tile_pieces, word_offsets
from .scales import head_scales, scale_arguments

_COUNTS = ["tokens", "num_slots", "skip_slot"]


@triton.jit
def _scatter_tile(
    program, cache_ptr, slots_ptr, src_ptr, scale, tokens, num_slots, skip_slot, slots_stride, cache_strides,
    src_strides, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr,
    TILE: tl.constexpr, SCALE_STRIDE: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    token, head, piece = tile_pieces(program, HEADS, HEAD_PIECES, TILE)
    # The source is read whatever the slot holds, so that neither load waits for the other.
    source = word_offsets(token * src_strides[0], head, piece, src_strides[1], src_strides[2], src_strides[3], PIECE)
    words = tl.load(src_ptr + source, mask=(token < tokens)[:, None])
    slot = tl.load(slots_ptr + token * slots_stride, mask=token < tokens, other=-1)
    if scale is not None:
        words = encode_scaled(words.to(tl.float32), head_scales(scale, head, SCALE_STRIDE), FORMAT)
    target = cache_offsets(slot, head, piece, cache_strides, PAGE_SIZE, PIECE)
    tl.store(cache_ptr + target, words, mask=is_real(slot, num_slots, skip_slot)[:, None])


@triton.jit(do_not_specialize=_COUNTS)
def scatter_kernel(
    cache_ptr, slots_ptr, src_ptr, scale, tokens, num_slots, skip_slot, slots_stride, cache_strides, src_strides,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr, FORMAT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    _scatter_tile(
        tl.program_id(0), cache_ptr, slots_ptr, src_ptr, scale, tokens, num_slots, skip_slot, slots_stride,
        cache_strides, src_strides, PAGE_SIZE, HEADS, HEAD_PIECES, PIECE, TILE, SCALE_STRIDE, FORMAT,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_COUNTS, "k_programs"])
def scatter_kv_kernel(
    k_cache_ptr, v_cache_ptr, slots_ptr, k_ptr, v_ptr, k_scale, v_scale, tokens, num_slots, skip_slot, slots_stride,
    k_programs, v_start, k_cache_strides, k_src_strides, v_cache_strides, v_src_strides, PAGE_SIZE: tl.constexpr,
    K_HEADS: tl.constexpr, K_HEAD_PIECES: tl.constexpr, K_PIECE: tl.constexpr, K_TILE: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr, K_FORMAT: tl.constexpr,
    V_HEADS: tl.constexpr, V_HEAD_PIECES: tl.constexpr, V_PIECE: tl.constexpr, V_TILE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr, V_FORMAT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    if program < k_programs:
        _scatter_tile(
            program, k_cache_ptr, slots_ptr, k_ptr, k_scale, tokens, num_slots, skip_slot, slots_stride,
            k_cache_strides, k_src_strides, PAGE_SIZE, K_HEADS, K_HEAD_PIECES, K_PIECE, K_TILE, K_SCALE_STRIDE,
            K_FORMAT,
        )  # fmt: skip
    else:
        _scatter_tile(
            program - k_programs, v_cache_ptr + v_start, slots_ptr, v_ptr, v_scale, tokens, num_slots, skip_slot,
            slots_stride, v_cache_strides, v_src_strides, PAGE_SIZE, V_HEADS, V_HEAD_PIECES, V_PIECE, V_TILE,
            V_SCALE_STRIDE, V_FORMAT,
        )  # fmt: skip


def _slot_arguments(cache: torch.Tensor, slots: torch.Tensor, paged: bool, skip_slot: int | None) -> dict[str, Any]:
    return slot_arguments(cache, paged) | {
        "tokens": len(slots),
        "skip_slot": slot_to_skip(skip_slot),
        "slots_stride": slots.stride(0),
        "num_warps": pieces.NUM_WARPS,
    }


def _row_arguments(cut: Cut, src: torch.Tensor, scaling: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    constants = {
        "HEADS": cut.heads,
        "HEAD_PIECES": max(cut.head_pieces, 1),  # empty rows get no program, but still compile
        "PIECE": cut.piece,
        "TILE": cut.tile,
    }
    return {
        f"{prefix}cache_strides": cut.cache_strides,
        f"{prefix}src_strides": (src.stride(0) * cut.words_per_element, *cut.rows_strides),
        **{prefix.upper() + name: value for name, value in (constants | scaling).items()},
    }


def plan_scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> Launch:
    cut = cut_rows(cache, src, paged, scale)
    return Launch(
        scatter_kernel,
        cut.programs(len(slots)),
        view_as={"cache_ptr": cut.cache_word, "src_ptr": cut.rows_word},
        **_slot_arguments(cache, slots, paged, skip_slot),
        **_row_arguments(cut, src, scale_arguments(scale, cache, cache_dtype)),
    )


def plan_scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: Scale,
    v_scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
    v_start: int = 0,
) -> Launch:
    """`v_start` is how many elements `v_cache` lies past the operand that each call passes for it."""
    k_cut, v_cut = cut_rows(k_cache, k, paged, k_scale), cut_rows(v_cache, v, paged, v_scale)
    k_programs = k_cut.programs(len(slots))
    return Launch(
        scatter_kv_kernel,
        k_programs + v_cut.programs(len(slots)),
        view_as={
            "k_cache_ptr": k_cut.cache_word,
            "k_ptr": k_cut.rows_word,
            "v_cache_ptr": v_cut.cache_word,
            "v_ptr": v_cut.rows_word,
        },
        k_programs=k_programs,
        v_start=v_start * v_cut.words_per_element,
        **_slot_arguments(k_cache, slots, paged, skip_slot),
        **_row_arguments(k_cut, k, scale_arguments(k_scale, k_cache, cache_dtype), "k_"),
        **_row_arguments(v_cut, v, scale_arguments(v_scale, v_cache, cache_dtype), "v_"),
    )


def plan_scatter_mla(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> Launcher:
    """The two parts of each row are written as the K and V caches of `scatter_kv`."""
    width = latent.shape[-1]
    left, right = cache[..., :width], cache[..., width:]
    k, v = (src.view(len(src), *part.shape[1 + paged :]) for src, part in ((latent, left), (rope, right)))
    v_start = width * cache.stride(-1)
    launch = plan_scatter_kv(left, right, slots, k, v, scale, scale, paged, skip_slot, cache_dtype, v_start)
    cache_and_scale_twice = itemgetter(0, 0, 1, 2, 3, 4, 4)
    return lambda operands, addresses: launch(cache_and_scale_twice(operands), cache_and_scale_twice(addresses))
