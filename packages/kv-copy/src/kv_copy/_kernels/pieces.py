"""How rows are cut up for copying.

A row is cut into equal pieces of a power-of-two length, and a program copies a tile of consecutive pieces,
whichever tokens they belong to. So short rows share a program, and a width such as 576 wastes no lanes.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.launch import WORD_OF_SIZE, ceil_div
from .._scales import Scale

PIECE_BYTES = 512
TILE_BYTES = 4096  # on an H100, 8,192 take 23% longer for 64 tokens; large copies are within 2% from 1,024 up
MAX_TILE_PIECES = 1024
NUM_WARPS = 4


class Cut(NamedTuple):
    """One cache and the dense rows on the other side of the copy, measured in words."""

    cache_word: Any
    rows_word: Any
    cache_strides: tuple[int, ...]  # page, offset in the page, head, piece, word
    rows_strides: tuple[int, ...]  # head, piece, word
    words_per_element: int
    heads: int
    head_pieces: int
    piece: int  # words in a piece
    tile: int  # pieces in a tile

    def programs(self, tokens: int) -> int:
        return ceil_div(tokens * self.heads * self.head_pieces, self.tile)


def slot_arguments(cache: torch.Tensor, paged: bool) -> dict[str, int]:
    page_size = cache.shape[1] if paged else 1
    return {"num_slots": len(cache) * page_size, "PAGE_SIZE": max(page_size, 1)}


def cut_rows(
    cache: torch.Tensor, rows: torch.Tensor, paged: bool, scale: Scale = None, tile_bytes: int | None = None
) -> Cut:
    """With a scale, a word is an element on both sides, though the two differ in size."""
    row_ndim = cache.ndim - 1 - paged
    heads, dim = (1, *cache.shape[-row_ndim:])[-2:]
    head_strides, dim_strides = zip(*[(0, *side.stride()[-row_ndim:])[-2:] for side in (cache, rows)], strict=True)
    per_head = isinstance(scale, torch.Tensor) and scale.numel() > 1
    if heads <= 1 or (head_strides == tuple(dim * stride for stride in dim_strides) and not per_head):
        heads, dim, head_strides = 1, heads * dim, (0, 0)

    # An element wider than any integer (complex128) is a piece by itself.
    word_bytes = min(rows.element_size(), 8)
    words = rows.element_size() // word_bytes
    elements = math.gcd(dim, PIECE_BYTES // word_bytes) if words == 1 else 1
    cache_strides, rows_strides = (
        (head * words, column * words * elements, column if words == 1 else 1)
        for head, column in zip(head_strides, dim_strides, strict=True)
    )
    slot_strides = (cache.stride(0) * words, cache.stride(1) * words if paged else 0)
    piece = elements * words
    tile = min((tile_bytes or TILE_BYTES) // (piece * word_bytes), MAX_TILE_PIECES)
    cache_word, rows_word = (WORD_OF_SIZE[word_bytes],) * 2 if scale is None else (tl.uint8, None)
    return Cut(
        cache_word, rows_word, slot_strides + cache_strides, rows_strides, words, heads, dim // elements, piece, tile
    )


@triton.jit
def tile_pieces(program, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, TILE: tl.constexpr):
    """The token, head and piece within the head of each piece in a program's tile."""
    ROW_PIECES: tl.constexpr = HEADS * HEAD_PIECES
    first = program.to(tl.int64) * TILE
    # Counted from the start of the first token's row, so that the divisions per piece are 32-bit.
    index = (first % ROW_PIECES).to(tl.int32) + tl.arange(0, TILE)
    in_row = index % ROW_PIECES
    return first // ROW_PIECES + index // ROW_PIECES, in_row // HEAD_PIECES, in_row % HEAD_PIECES


@triton.jit
def word_offsets(row_offset, head, piece, head_stride, piece_stride, word_stride, PIECE: tl.constexpr):
    """The offset of every word in a tile, `[TILE, PIECE]`."""
    piece_offset = row_offset + head.to(tl.int64) * head_stride + piece.to(tl.int64) * piece_stride
    return piece_offset[:, None] + tl.arange(0, PIECE).to(tl.int64)[None, :] * word_stride


@triton.jit
def slot_offsets(slot, strides, PAGE_SIZE: tl.constexpr):
    return (slot // PAGE_SIZE).to(tl.int64) * strides[0] + (slot % PAGE_SIZE).to(tl.int64) * strides[1]


@triton.jit
def cache_offsets(slot, head, piece, strides, PAGE_SIZE: tl.constexpr, PIECE: tl.constexpr):
    return word_offsets(slot_offsets(slot, strides, PAGE_SIZE), head, piece, strides[2], strides[3], strides[4], PIECE)
