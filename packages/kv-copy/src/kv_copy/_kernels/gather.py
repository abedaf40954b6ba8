"""`out[token] = cache[slots[token]]`, times a scale if there is one, or zeros for padding."""

import torch
import triton
import triton.language as tl

from .._runtime.device_fp8 import decode
from .._runtime.device_functions import is_real, rounded_to, unravel, wait_for_earlier_kernels
from .._runtime.launch import Launch, merged_axes
from .._scales import Scale
from . import pieces
from .pieces import cache_offsets, cut_rows, slot_arguments, tile_pieces, word_offsets
from .scales import head_scales, scale_arguments


@triton.jit(do_not_specialize=["tokens", "num_slots"])
def gather_kernel(
    cache_ptr, slots_ptr, scale, out_ptr, tokens, num_slots, axis_sizes, slots_strides, token_strides, cache_strides,
    out_strides, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr,
    TILE: tl.constexpr, SCALE_STRIDE: tl.constexpr, FORMAT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, head, piece = tile_pieces(tl.program_id(0), HEADS, HEAD_PIECES, TILE)
    slot = tl.load(slots_ptr + unravel(token, axis_sizes, slots_strides), mask=token < tokens, other=-1)
    real = is_real(slot, num_slots, -1)
    source = cache_offsets(slot, head, piece, cache_strides, PAGE_SIZE, PIECE)
    if scale is None:
        words = tl.load(cache_ptr + source, mask=real[:, None], other=0)
    else:
        # A thread reads as many values as it writes at once, or they would pass through shared memory.
        codes = tl.load(tl.max_contiguous(cache_ptr + source, (1, 8)), mask=real[:, None], other=0)
        values = decode(codes, FORMAT) * tl.where(real, head_scales(scale, head, SCALE_STRIDE), 0)[:, None]
        words = rounded_to(values, out_ptr.dtype.element_ty)
    row_offset = unravel(token, axis_sizes, token_strides)
    target = word_offsets(row_offset, head, piece, out_strides[0], out_strides[1], out_strides[2], PIECE)
    tl.store(out_ptr + target, words, mask=(token < tokens)[:, None])


def plan_gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: Scale,
    paged: bool,
    dtype: torch.dtype | None,
    cache_dtype: torch.dtype | None,
    out: torch.Tensor,
) -> Launch:
    cut = cut_rows(cache, out, paged, scale)
    sizes, slots_strides, token_strides = merged_axes(slots.shape, slots.stride(), out.stride())
    return Launch(
        gather_kernel,
        cut.programs(slots.numel()),
        view_as={"cache_ptr": cut.cache_word, "out_ptr": cut.rows_word},
        tokens=slots.numel(),
        axis_sizes=sizes,
        slots_strides=slots_strides,
        token_strides=tuple(stride * cut.words_per_element for stride in token_strides),
        cache_strides=cut.cache_strides,
        out_strides=cut.rows_strides,
        HEADS=cut.heads,
        HEAD_PIECES=cut.head_pieces,
        PIECE=cut.piece,
        TILE=cut.tile,
        num_warps=pieces.NUM_WARPS,
        **slot_arguments(cache, paged),
        **scale_arguments(scale, cache, cache_dtype),
    )
