"""Sets of a tile's places as bitmaps, with one uint32 word of neighbouring places for each thread.

A tile is `[WORD, THREADS]`, and each thread holds a column in its registers. Any other layout is only slower.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Bitmap(NamedTuple):
    words: Any
    ends: Any  # how many members there are up to the end of each word
    word_size: Any  # in places
    count: Any


@triton.jit
def load_tile(ptr, stride, length, THREADS: tl.constexpr, WORD: tl.constexpr):
    """Scores, with -inf from `length` on. Each group of WORD threads takes a square of places, a row at a time."""
    # It is loaded as a vector, since for strided scores Triton's releases differ in which axis they give the threads.
    index = tl.arange(0, WORD * THREADS)
    thread, row = index % THREADS, index // THREADS * WORD
    first = thread // WORD * WORD * WORD + thread % WORD
    ptr = ptr + first.to(tl.int64) * stride + row.to(tl.int64) * stride
    return tl.reshape(tl.load(ptr, mask=row < length - first, other=float("-inf")), [WORD, THREADS])


@triton.jit
def count_bits(words):
    """The compiler makes one instruction of this."""
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def to_words(members):
    """Word w has bit j set if place `w * WORD + j` is a member."""
    WORD: tl.constexpr = members.shape[0]
    bit = tl.full([WORD], 1, tl.uint32) << tl.arange(0, WORD).to(tl.uint32)
    words = tl.sum(tl.where(members, bit[:, None], 0), 0)
    # Each group is now a square matrix of bits. Transpose it, by swapping ever larger blocks between threads.
    THREADS: tl.constexpr = members.shape[1]
    thread = tl.arange(0, THREADS)
    for level in tl.static_range(5):
        if 2**level < WORD:
            pairs = tl.reshape(words, [THREADS // 2 ** (level + 1), 2, 2**level])
            theirs = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, [THREADS])
            lower = tl.full([], (2**32 - 1) // (2**2**level + 1), tl.uint32)  # the lower half of each block
            as_first = (words & lower) | ((theirs & lower) << 2**level)
            as_second = ((words >> 2**level & lower) << 2**level) | (theirs >> 2**level & lower)
            words = tl.where(thread & 2**level == 0, as_first, as_second)
    return words


@triton.jit
def lowest_bits(words, count):
    """Each word with only its lowest `count` set bits."""
    kept = tl.zeros_like(words)
    for level in tl.static_range(4, -1, -1):
        wider = ((kept + 1) << 2**level) - 1
        kept = tl.where(count_bits(words & wider) < count, wider, kept)
    return tl.where(count > 0, words & (2 * kept + 1), 0)


@triton.jit
def sums_before(counts):
    """The exclusive prefix sums of a vector. `tl.cumsum` alone has every thread add up every warp."""
    WARPS: tl.constexpr = counts.shape[0] // 32
    by_warp, warp = tl.reshape(counts, [WARPS, 32]), tl.arange(0, WARPS)
    totals = tl.broadcast_to(tl.sum(by_warp, 1)[None, :], [WARPS, WARPS])
    earlier = tl.sum(tl.where(warp[None, :] < warp[:, None], totals, 0), 1)
    return tl.reshape(tl.cumsum(by_warp, 1) + earlier[:, None], counts.shape) - counts
