"""`cache[slots[token]] = src[token]`, for one cache or two."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch
from . import pieces
from .pieces import Cut, cache_offsets, cut_rows, tile_pieces, word_offsets

_COUNTS = ["tokens", "num_slots", "skip_slot"]


@triton.jit
def _scatter_tile(
    program, cache_ptr, slots_ptr, src_ptr, tokens, num_slots, skip_slot, slots_stride, cache_strides, src_strides,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, head, piece = tile_pieces(program, HEADS, HEAD_PIECES, TILE)
    # The source is read whatever the slot holds, so that neither load waits for the other.
    source = word_offsets(token * src_strides[0], head, piece, src_strides[1], src_strides[2], src_strides[3], PIECE)
    words = tl.load(src_ptr + source, mask=(token < tokens)[:, None])
    slot = tl.load(slots_ptr + token * slots_stride, mask=token < tokens, other=-1)
    real = (slot >= 0) & (slot < num_slots) & (slot != skip_slot)
    tl.store(cache_ptr + cache_offsets(slot, head, piece, cache_strides, PAGE_SIZE, PIECE), words, mask=real[:, None])


@triton.jit(do_not_specialize=_COUNTS)
def scatter_kernel(
    cache_ptr, slots_ptr, src_ptr, tokens, num_slots, skip_slot, slots_stride, cache_strides, src_strides,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    _scatter_tile(
        tl.program_id(0), cache_ptr, slots_ptr, src_ptr, tokens, num_slots, skip_slot, slots_stride,
        cache_strides, src_strides, PAGE_SIZE, HEADS, HEAD_PIECES, PIECE, TILE,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_COUNTS, "k_programs"])
def scatter_kv_kernel(
    k_cache_ptr, v_cache_ptr, slots_ptr, k_ptr, v_ptr, tokens, num_slots, skip_slot, slots_stride, k_programs,
    k_cache_strides, k_src_strides, v_cache_strides, v_src_strides, PAGE_SIZE: tl.constexpr,
    K_HEADS: tl.constexpr, K_HEAD_PIECES: tl.constexpr, K_PIECE: tl.constexpr, K_TILE: tl.constexpr,
    V_HEADS: tl.constexpr, V_HEAD_PIECES: tl.constexpr, V_PIECE: tl.constexpr, V_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    if program < k_programs:
        _scatter_tile(
            program, k_cache_ptr, slots_ptr, k_ptr, tokens, num_slots, skip_slot, slots_stride,
            k_cache_strides, k_src_strides, PAGE_SIZE, K_HEADS, K_HEAD_PIECES, K_PIECE, K_TILE,
        )  # fmt: skip
    else:
        _scatter_tile(
            program - k_programs, v_cache_ptr, slots_ptr, v_ptr, tokens, num_slots, skip_slot, slots_stride,
            v_cache_strides, v_src_strides, PAGE_SIZE, V_HEADS, V_HEAD_PIECES, V_PIECE, V_TILE,
        )  # fmt: skip


def _slot_arguments(cache: torch.Tensor, slots: torch.Tensor, paged: bool, skip_slot: int | None) -> dict[str, Any]:
    page_size = cache.shape[1] if paged else 1
    return {
        "tokens": len(slots),
        "num_slots": len(cache) * page_size,
        "skip_slot": -1 if skip_slot is None else skip_slot,
        "slots_stride": slots.stride(0),
        "PAGE_SIZE": max(page_size, 1),
        "num_warps": pieces.NUM_WARPS,
    }


def _row_arguments(cut: Cut, src: torch.Tensor, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}cache_strides": cut.cache_strides,
        f"{prefix}src_strides": (src.stride(0) * cut.words_per_element, *cut.rows_strides),
        f"{prefix.upper()}HEADS": cut.heads,
        f"{prefix.upper()}HEAD_PIECES": max(cut.head_pieces, 1),  # empty rows get no program, but still compile
        f"{prefix.upper()}PIECE": cut.piece,
        f"{prefix.upper()}TILE": cut.tile,
    }


def plan_scatter(
    cache: torch.Tensor, slots: torch.Tensor, src: torch.Tensor, paged: bool, skip_slot: int | None
) -> Launch:
    cut = cut_rows(cache, src, paged)
    return Launch(
        scatter_kernel,
        cut.programs(len(slots)),
        view_as={"cache_ptr": cut.word, "src_ptr": cut.word},
        **_slot_arguments(cache, slots, paged, skip_slot),
        **_row_arguments(cut, src),
    )


def plan_scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    paged: bool,
    skip_slot: int | None,
) -> Launch:
    k_cut, v_cut = cut_rows(k_cache, k, paged), cut_rows(v_cache, v, paged)
    k_programs = k_cut.programs(len(slots))
    return Launch(
        scatter_kv_kernel,
        k_programs + v_cut.programs(len(slots)),
        view_as={"k_cache_ptr": k_cut.word, "k_ptr": k_cut.word, "v_cache_ptr": v_cut.word, "v_ptr": v_cut.word},
        k_programs=k_programs,
        **_slot_arguments(k_cache, slots, paged, skip_slot),
        **_row_arguments(k_cut, k, "k_"),
        **_row_arguments(v_cut, v, "v_"),
    )
