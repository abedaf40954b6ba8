"""Blocks of runs. A run is some tokens that a filter reads one after another, and one thread holds it in registers.

A block is a tuple with a `[runs, channels]` tensor for each token of a run, so sliding a filter along it moves no data.
With a dilation of d, a run takes every d-th token. Runs come first, because Triton spreads a warp along the first axis
unless it sees that another is contiguous.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to
from .tap_masks import has_bit, is_one_sequence
from .tokens import token_ptr


@triton.jit
def split_program(program, others, TILE: tl.constexpr):
    """A program's tile of channels, and its index below `others`. Consecutive programs read consecutive memory."""
    if TILE.runs > 1:  # on an H100, the other order takes 5% longer
        tile, other = program // others, program % others
    else:
        tile, other = program % TILE.channel_tiles, program // TILE.channel_tiles
    return tile, other


@triton.jit
def find_channels(x, tile, TILE: tl.constexpr):
    """A tile's channels, and by how many tokens its runs must start early to be aligned in memory."""
    tile = tile.to(tl.int64)
    channel = (tile // TILE.spread * TILE.channels + tl.arange(0, TILE.channels)) * TILE.spread + tile % TILE.spread
    return channel[None, :], tile % TILE.spread * x.channel_stride % TILE.spread


@triton.jit
def _exists(channel, conv, TILE: tl.constexpr):
    """Which channels exist. If `DIM` is a whole number of tiles, this is constant and the compiler drops the masks."""
    return (channel < conv.DIM) | (TILE.channel_tiles * TILE.channels == conv.DIM)


@triton.jit
def _run_start(run, DILATION: tl.constexpr, LENGTH: tl.constexpr):
    return run // DILATION * (DILATION * LENGTH) + run % DILATION


@triton.jit
def find_runs(sequences, block, blocks_in_row, lead, DILATION: tl.constexpr, TILE: tl.constexpr):
    """A block's row, its first token, and that of each run."""
    if sequences.cu_seqlens is None:
        row, block = block // blocks_in_row, block % blocks_in_row
    else:
        row = block * 0
    run = block.to(tl.int64) * TILE.runs
    start = _run_start(run + tl.arange(0, TILE.runs)[:, None], DILATION, TILE.length) - lead
    return row.to(tl.int64), _run_start(run, DILATION, TILE.length) - lead, start


@triton.jit
def is_plain(sequences, span, row, first, conv, PREFIX: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr):
    """Whether every tap of a block reads, up to token `END` of its runs. Most do, and need no masks."""
    REACH: tl.constexpr = TILE.gap + (END - 1) * conv.DILATION + 1
    plain = is_one_sequence(sequences, span, row, first, PREFIX, conv.HISTORY, REACH)
    if TILE.vector > 1:
        BEFORE: tl.constexpr = (conv.HISTORY + TILE.vector - 1) // TILE.vector * TILE.vector
        plain &= (first >= BEFORE) & (
            first + (REACH + TILE.vector - 1) // TILE.vector * TILE.vector <= sequences.tokens
        )
    return plain


@triton.jit
def _vector_ptr(tensor, row, start, channel, VECTOR: tl.constexpr):
    offset = row * tensor.row_stride + channel * tensor.channel_stride + start
    return tensor.ptr + aligned(offset, VECTOR)[:, :, None]


@triton.jit
def _four_words(vectors):
    """`[runs, channels, 4]` as four `[runs, channels]` tensors."""
    RUNS: tl.constexpr = vectors.shape[0]
    parts = (vectors.reshape(RUNS, vectors.numel // RUNS),)
    for _ in tl.static_range(2):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i].reshape(RUNS, parts[i].shape[1] // 2, 2))
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _stacked(parts, HALVINGS: tl.constexpr):
    """Stack `[runs, channels]` tensors along a new last axis."""
    whole = parts
    for _ in tl.static_range(HALVINGS):
        joined = ()
        for i in tl.static_range(len(whole) // 2):
            joined += (tl.interleave(whole[i], whole[i + len(whole) // 2]),)
        whole = joined
    return whole[0].reshape(parts[0].shape[0], parts[0].shape[1], len(parts))


@triton.jit
def _room(start, tokens, DILATION: tl.constexpr):
    """The range of indices into each run that lie within its row, cut to what fits 32 bits."""
    low, high = -(start // DILATION), tl.where(start < tokens, (tokens - start + (DILATION - 1)) // DILATION, -1024)
    return tl.maximum(low, -1024).to(tl.int32), tl.minimum(high, 1024).to(tl.int32)


@triton.jit
def _load_each(
    tensor, row, start, tokens, channel, conv, FIRST: tl.constexpr, END: tl.constexpr, PLAIN: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    low, high = _room(start, tokens, conv.DILATION)
    each_ptr, loaded = token_ptr(tensor, row, start + FIRST * conv.DILATION, channel), ()
    columns, step = _exists(channel, conv, TILE), tl.full((), conv.DILATION, tl.int64) * tensor.token_stride
    for i in tl.static_range(FIRST, END):
        loaded += (tl.load(each_ptr, mask=columns if PLAIN else columns & ((low <= i) & (high > i))),)
        each_ptr += step
    return loaded


@triton.jit
def load_vectors(
    tensor, row, start, tokens, channel, conv, FIRST: tl.constexpr, END: tl.constexpr, PLAIN: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """The whole vectors that hold tokens `FIRST` to `END` of each run, or none if the tile has no vectors.

    They come as 32-bit words, which ptxas keeps packed across a branch.
    """
    vectors = ()
    if TILE.vector > 1:
        low, high = _room(start, tokens, 1)
        vector_ptr = _vector_ptr(tensor, row, start, channel, TILE.vector)
        for index in tl.static_range(FIRST // TILE.vector * TILE.vector, END, TILE.vector):
            whole = _exists(channel, conv, TILE)
            if not PLAIN:
                whole &= (low <= index) & (high >= index + TILE.vector)
            word_ptr = (vector_ptr + index).to(tl.pointer_type(tl.int32)) + tl.arange(0, 4)[None, None, :]
            vectors += (tl.load(word_ptr, mask=whole[:, :, None]),)
    return vectors


@triton.jit
def load_runs(
    tensor, vectors, row, start, tokens, channel, conv, FIRST: tl.constexpr, END: tl.constexpr, PLAIN: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Tokens `FIRST` to `END` of each run, taken from `vectors` if there are any. They are junk outside the row."""
    if len(vectors) == 0:
        loaded = _load_each(tensor, row, start, tokens, channel, conv, FIRST, END, PLAIN, TILE)
    else:
        DTYPE: tl.constexpr = tensor.ptr.dtype.element_ty
        values, loaded = (), ()
        for i in tl.static_range(len(vectors)):
            words = _four_words(vectors[i])
            for k in tl.static_range(4):
                if DTYPE.primitive_bitwidth == 32:
                    values += (words[k],)
                else:
                    values += (words[k].to(tl.int16), (words[k] >> 16).to(tl.int16))
        for i in tl.static_range(END - FIRST):
            loaded += (values[FIRST % TILE.vector + i].to(DTYPE, bitcast=True),)
    return loaded


@triton.jit
def cuts_a_vector(first, tokens, conv, END: tl.constexpr, TILE: tl.constexpr):
    """Whether the row starts or ends inside one of the block's 16-byte loads. It is then loaded token by token."""
    at_start = (first - conv.HISTORY < TILE.vector) & (first % TILE.vector != 0)
    return at_start | (first + (TILE.gap + END + TILE.vector) > tokens) & ((tokens - first) % TILE.vector != 0)


@triton.jit
def store_runs(tensor, row, start, channel, conv, results, stored, TILE: tl.constexpr):
    """Store the float32 results that have a bit in `stored`, or with None, all."""
    rounded, columns = (), _exists(channel, conv, TILE)
    for i in tl.static_range(TILE.length):
        rounded += (rounded_to(results[i], tensor.ptr.dtype.element_ty),)
    left = -1 if stored is None else stored & ((1 << TILE.length) - 1)
    if TILE.stores_vectors:
        vector_ptr = _vector_ptr(tensor, row, start, channel, TILE.vector) + tl.arange(0, TILE.vector)[None, None, :]
        for index in tl.static_range(0, TILE.length, TILE.vector):
            bits = ((1 << TILE.vector) - 1) << index
            whole = left & bits == bits
            vectors = _stacked(rounded[index : index + TILE.vector], TILE.halvings)
            tl.store(vector_ptr + index, vectors, mask=tl.where(whole, columns, False)[:, :, None])
            left = tl.where(whole, left ^ bits, left)
    if not TILE.stores_vectors or (stored is not None and tl.max(left) != 0):
        each_ptr = token_ptr(tensor, row, start, channel)
        step = tl.full((), conv.DILATION, tl.int64) * tensor.token_stride
        for i in tl.static_range(TILE.length):
            tl.store(each_ptr, rounded[i], mask=tl.where(has_bit(left, i), columns, False))
            each_ptr += step
