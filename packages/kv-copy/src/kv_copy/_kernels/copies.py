"""Cutting a copy between a cache and dense rows into chunks, whatever their dtype and strides."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .._runtime.device_chunks import CHUNK_BYTES, Chunks, RowStrides, chunks_per_tile, count_tiles
from .._runtime.device_functions import WORD_OF_SIZE
from .._runtime.device_pages import Pages, pages_of
from .._runtime.scales import Scale
from .tiles import COPY_TILE_BYTES


class Copy(NamedTuple):
    pages: Pages
    cache_strides: RowStrides
    rows_strides: RowStrides
    chunks: Chunks
    cache_word: Any
    rows_word: Any
    words_per_element: int
    is_empty: bool

    def programs(self, tokens: int) -> int:
        return 0 if self.is_empty else count_tiles(tokens, self.chunks)


def describe_copy(
    cache: torch.Tensor, rows: torch.Tensor, paged: bool, scale: Scale = None, tile_bytes: int = COPY_TILE_BYTES
) -> Copy:
    """`rows` may be narrower than the cache's. With a scale, a word is an element on both sides, whatever its size."""
    heads, dim = cache.shape[-2] if cache.ndim - paged == 3 else 1, rows.shape[-1]
    dim_strides = cache.stride(-1), rows.stride(-1)
    head_strides = (cache.stride(-2), rows.stride(-2)) if heads > 1 else (0, 0)
    per_head = isinstance(scale, torch.Tensor) and scale.numel() > 1
    if heads <= 1 or (head_strides == tuple(dim * stride for stride in dim_strides) and not per_head):
        heads, dim, head_strides = 1, heads * dim, (0, 0)

    # An element wider than any integer (complex128) is a chunk by itself.
    word_bytes = min(rows.element_size(), 8)
    words = rows.element_size() // word_bytes
    elements = math.gcd(dim, CHUNK_BYTES // word_bytes) if words == 1 else 1
    cache_strides, rows_strides = (
        RowStrides(head * words, column * words * elements, column if words == 1 else 1)
        for head, column in zip(head_strides, dim_strides, strict=True)
    )
    per_tile = chunks_per_tile(elements * words * word_bytes, tile_bytes)
    return Copy(
        pages=pages_of(cache, paged, words),
        cache_strides=cache_strides,
        rows_strides=rows_strides,
        # Empty rows get no program, but their kernel must still compile.
        chunks=Chunks(HEADS=heads, PER_HEAD=max(dim // elements, 1), WORDS=elements * words, PER_TILE=per_tile),
        cache_word=WORD_OF_SIZE[word_bytes] if scale is None else tl.uint8,
        rows_word=WORD_OF_SIZE[word_bytes] if scale is None else None,
        words_per_element=words,
        is_empty=heads * dim == 0,
    )
