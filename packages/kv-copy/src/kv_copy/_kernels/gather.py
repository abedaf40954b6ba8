"""`out[token] = cache[slots[token]]`, or zeros for padding."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import wait_for_earlier_kernels
from .._runtime.launch import Launch
from . import pieces
from .pieces import cache_offsets, cut_rows, tile_pieces, word_offsets


@triton.jit(do_not_specialize=["tokens", "num_slots"])
def gather_kernel(
    cache_ptr, slots_ptr, out_ptr, tokens, num_slots, axis_sizes, slots_strides, token_strides, cache_strides,
    out_strides, AXES: tl.constexpr, PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, head, piece = tile_pieces(tl.program_id(0), HEADS, HEAD_PIECES, TILE)

    # Unravel the token along the axes of `slots`, innermost first.
    rest, slot_offset, row_offset = token, token * 0, token * 0
    for axis in tl.static_range(AXES - 1):
        slot_offset += rest % axis_sizes[axis] * slots_strides[axis]
        row_offset += rest % axis_sizes[axis] * token_strides[axis]
        rest //= axis_sizes[axis]
    slot_offset += rest * slots_strides[AXES - 1]
    row_offset += rest * token_strides[AXES - 1]

    slot = tl.load(slots_ptr + slot_offset, mask=token < tokens, other=-1)
    real = (slot >= 0) & (slot < num_slots)
    source = cache_offsets(slot, head, piece, cache_strides, PAGE_SIZE, PIECE)
    words = tl.load(cache_ptr + source, mask=real[:, None], other=0)
    target = word_offsets(row_offset, head, piece, out_strides[0], out_strides[1], out_strides[2], PIECE)
    tl.store(out_ptr + target, words, mask=(token < tokens)[:, None])


def _token_axes(slots: torch.Tensor, out: torch.Tensor) -> list[tuple[int, int, int]]:
    """The size, slots stride and out stride of each axis of `slots`, innermost first, merged where strides allow."""
    axes: list[tuple[int, int, int]] = []
    for axis in reversed(range(slots.ndim)):
        size, strides = slots.shape[axis], (slots.stride(axis), out.stride(axis))
        if axes and strides == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        elif size != 1:
            axes.append((size, *strides))
    return axes or [(1, 1, 0)]


def plan_gather(cache: torch.Tensor, slots: torch.Tensor, paged: bool, out: torch.Tensor) -> Launch:
    cut = cut_rows(cache, out, paged)
    sizes, slots_strides, token_strides = zip(*_token_axes(slots, out), strict=True)
    page_size = cache.shape[1] if paged else 1
    return Launch(
        gather_kernel,
        cut.programs(slots.numel()),
        view_as={"cache_ptr": cut.word, "out_ptr": cut.word},
        tokens=slots.numel(),
        num_slots=len(cache) * page_size,
        axis_sizes=(*sizes[:-1], 0),  # the outermost is not needed, and would be specialised on
        slots_strides=slots_strides,
        token_strides=tuple(stride * cut.words_per_element for stride in token_strides),
        cache_strides=cut.cache_strides,
        out_strides=cut.rows_strides,
        AXES=len(sizes),
        PAGE_SIZE=max(page_size, 1),
        HEADS=cut.heads,
        HEAD_PIECES=cut.head_pieces,
        PIECE=cut.piece,
        TILE=cut.tile,
        num_warps=pieces.NUM_WARPS,
    )
