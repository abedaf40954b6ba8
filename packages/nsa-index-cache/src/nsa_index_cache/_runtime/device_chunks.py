# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""How rows are cut up for copying. Importing this needs Triton.

A row is cut into equal chunks of a power-of-two length, and a program copies a tile of consecutive chunks,
whichever tokens they belong to. So short rows share a program, and a width such as 576 wastes no lanes.
Strides count words, which are the elements as integers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .sizes import ceil_div

CHUNK_BYTES = 512  # at most
MAX_TILE_CHUNKS = 1024


class RowStrides(NamedTuple):
    head: int
    chunk: int
    word: int


class Chunks(NamedTuple):
    HEADS: int
    PER_HEAD: int
    WORDS: int  # in a chunk
    PER_TILE: int


def chunks_per_tile(chunk_bytes: int, tile_bytes: int) -> int:
    return min(tile_bytes // chunk_bytes, MAX_TILE_CHUNKS)


def count_tiles(tokens: int, chunks: Chunks) -> int:
    return ceil_div(tokens * (chunks.HEADS * chunks.PER_HEAD), chunks.PER_TILE)


@triton.jit
def tile_chunks(tile, chunks):
    """The token, the head and the chunk within that head, of each chunk in a tile."""
    ROW_CHUNKS: tl.constexpr = chunks.HEADS * chunks.PER_HEAD
    first = tile.to(tl.int64) * chunks.PER_TILE
    # Counted from the start of the first token's row, so that the divisions per chunk are 32-bit.
    index = (first % ROW_CHUNKS).to(tl.int32) + tl.arange(0, chunks.PER_TILE)
    in_row = index % ROW_CHUNKS
    return first // ROW_CHUNKS + index // ROW_CHUNKS, in_row // chunks.PER_HEAD, in_row % chunks.PER_HEAD


@triton.jit
def word_offsets(row_offset, head, chunk, strides, chunks):
    """The offset of every word in a tile, `[PER_TILE, WORDS]`."""
    chunk_offset = row_offset + head.to(tl.int64) * strides.head + chunk.to(tl.int64) * strides.chunk
    return chunk_offset[:, None] + tl.arange(0, chunks.WORDS).to(tl.int64)[None, :] * strides.word
