"""States that are contiguous along their length, moved as 64-bit words of four 16-bit values.

Four channels' states fill `STATE_LEN` consecutive words, and a token of them one word. A thread turns one form into
the other in registers. On an H200, going through shared memory instead takes a quarter longer or more.
"""

import torch
import triton
import triton.language as tl

from .tokens import Tokens, token_ptr

MAX_STATE_LEN = 8


def has_words(states: torch.Tensor) -> bool:
    """Of `[..., dim, state_len]`."""
    (*_, dim, state_len), (*outer, channel_stride, step_stride) = states.shape, states.stride()
    if not 1 < state_len <= MAX_STATE_LEN or (states.element_size(), channel_stride, step_stride) != (2, state_len, 1):
        return False
    return not (any(each % 4 for each in (dim, *outer)) or states.data_ptr() % 8)


def moves_in_words(pool: torch.Tensor, x: Tokens) -> bool:
    if x.ptr.dtype != pool.dtype or not has_words(pool) or x.channel_stride != 1:
        return False
    return not (x.token_stride % 4 or x.row_stride % 4 or x.ptr.address % 8)


@triton.jit
def _transposed(words, ROWS: tl.constexpr):
    """The words' values, taken as a matrix of `ROWS` rows, transposed."""
    result = ()
    for first in tl.static_range(0, 4 * len(words), 4):
        word = tl.zeros_like(words[0])
        for i in tl.static_range(first, first + 4):
            word |= _value(words, i % ROWS * (4 * len(words) // ROWS) + i // ROWS) << (16 * (i % 4))
        result += (word,)
    return result


@triton.jit
def _value(words, INDEX: tl.constexpr):
    return (words[INDEX // 4] >> (16 * (INDEX % 4))) & 0xFFFF


@triton.jit
def _groups(first_channel, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    group = first_channel // 4 + tl.arange(0, CHANNELS // 4)
    return group, group < DIM // 4


@triton.jit
def load_words(pool, update, wanted, first_channel, CHANNELS: tl.constexpr):
    """A vector of words for each column of the old state, or zeros unless it is `wanted`."""
    group, exists = _groups(first_channel, pool.DIM, CHANNELS)
    words_ptr, words = update.source_ptr.to(tl.pointer_type(tl.int64)) + group * pool.STATE_LEN, ()
    for i in tl.static_range(pool.STATE_LEN):
        words += (tl.load(words_ptr + i, mask=tl.where(wanted, exists, False), other=0),)
    return _transposed(words, 4)


@triton.jit
def kept_columns(pool, update, old):
    """The `KEPT` columns from `first`, or zeros unless the sequence is continued."""
    columns = ()
    for step in tl.static_range(pool.KEPT):
        column = old[step]
        if pool.accepted is not None:
            for first in tl.static_range(1, pool.STATE_LEN - pool.KEPT + 1):
                column = tl.where(update.first == first, old[first + step], column)
        columns += (tl.where(update.continued, column, 0),)
    return columns


@triton.jit
def as_channels(words, dtype: tl.constexpr):
    """A vector of words as one of its values, which is four times as long."""
    even = tl.interleave(words.to(tl.int16), (words >> 32).to(tl.int16))
    odd = tl.interleave((words >> 16).to(tl.int16), (words >> 48).to(tl.int16))
    return tl.interleave(even, odd).to(dtype, bitcast=True)


@triton.jit
def as_words(channels):
    """The reverse of `as_channels`."""
    even, odd = tl.split(channels.to(tl.uint16, bitcast=True).to(tl.int64).reshape(channels.shape[0] // 4, 2, 2))
    low, high = tl.split(even | odd << 16)
    return low | high << 32


@triton.jit
def store_words(state_ptr, columns, wanted, first_channel, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    """Store a state, given a vector of words for each column."""
    group, exists = _groups(first_channel, DIM, CHANNELS)
    words, words_ptr = (
        _transposed(columns, len(columns)),
        state_ptr.to(tl.pointer_type(tl.int64)) + group * len(columns),
    )
    mask = tl.where(wanted, exists, False)
    # On an H200, storing two words at a time takes a third off drafts with 6 columns, and adds 6% with 4.
    if len(columns) % 2 == 0 and len(columns) > 4:
        for i in tl.static_range(0, len(columns), 2):
            tl.store(
                words_ptr[:, None] + i + tl.arange(0, 2)[None, :], tl.join(words[i], words[i + 1]), mask=mask[:, None]
            )
    else:
        for i in tl.static_range(len(columns)):
            tl.store(words_ptr + i, words[i], mask=mask)


@triton.jit
def shift_words(pool, update, old, x, first_channel, CHANNELS: tl.constexpr):
    """`shift_state`, given the `old` state from `load_words`."""
    group, exists = _groups(first_channel, pool.DIM, CHANNELS)
    kept, columns = kept_columns(pool, update, old), ()
    for step in tl.static_range(pool.STATE_LEN):
        column = old[step]
        if step < pool.WRITTEN:
            position = step + update.shift - pool.KEPT
            is_token = (position >= 0) & (position < update.length)
            row_ptr = token_ptr(x, update.row, update.start + position, 0).to(tl.pointer_type(tl.int64))
            column = tl.load(row_ptr + group, mask=tl.where(is_token, exists, False))
            for later in tl.static_range(step + 1, pool.KEPT):
                column = tl.where(update.shift == later - step, kept[later], column)
            if pool.accepted is not None:
                column = tl.where(position < update.length, column, old[step])
        columns += (column,)
    tl.debug_barrier()  # in a small tile, several threads read the words that one of them overwrites
    store_words(update.target_ptr, columns, update.served, first_channel, pool.DIM, CHANNELS)
