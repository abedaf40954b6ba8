"""Which taps of a run's tokens read a token, and which would cross into another sequence. See runs.py for runs."""

import triton
import triton.language as tl

from .tokens import find_positions, load_ids


@triton.jit
def is_one_sequence(sequences, row, first, HEAD: tl.constexpr, HISTORY: tl.constexpr, COUNT: tl.constexpr):
    """Whether `COUNT` tokens and the `HISTORY` before them lie in one sequence, and none is among its first `HEAD`."""
    position, remaining = find_positions(sequences, row, first)
    within = (position >= HEAD) & (position >= HISTORY) & (remaining >= COUNT)
    if sequences.ids is not None:
        own = load_ids(sequences.ids, row, first, within)
        index = tl.minimum(tl.arange(0, triton.next_power_of_2(HISTORY + COUNT)), HISTORY + COUNT - 1)
        differs = load_ids(sequences.ids, row, first - HISTORY + index, within) != own
        within = (own >= 0) & (tl.max(differs.to(tl.int32)) == 0)
    return within


@triton.jit
def _bits(flags):
    bits = flags.to(tl.int32) << tl.arange(0, flags.shape[1])[None, :]
    return tl.sum(bits) if flags.shape[0] == 1 else tl.sum(bits, 1)[:, None]  # a scalar needs no change of layout


@triton.jit
def has_bit(bits, INDEX: tl.constexpr):
    return (bits >> INDEX) & 1 != 0


@triton.jit
def find_links(sequences, row, start, conv, HEAD: tl.constexpr, COUNT: tl.constexpr):
    """A bit for each of `COUNT` tokens of a run: whether this program stores it, and for each tap whether it reads.

    Other programs see to the first `HEAD` tokens of each sequence. The last tap reads the token itself.
    """
    token = start + tl.arange(0, triton.next_power_of_2(COUNT))[None, :] * conv.DILATION
    position, _ = find_positions(sequences, row, token)
    stored = (token >= 0) & (token < sequences.tokens) & ((position < 0) | (position >= HEAD))
    links = ()
    for back in tl.static_range(conv.HISTORY, -1, -conv.DILATION):
        linked = stored & (position >= back)
        if sequences.ids is not None:
            own = load_ids(sequences.ids, row, token, position >= 0)
            linked = (own >= 0) & (load_ids(sequences.ids, row, token - back, linked) == own)
        links += (_bits(linked),)
    return _bits(stored), links


@triton.jit
def if_linked(value, links, TAP: tl.constexpr, INDEX: tl.constexpr):
    """Zero unless that tap of that token reads, which all do if `links` is empty. A product would let NaN through."""
    if len(links) > 0:
        value = tl.where(has_bit(links[TAP], INDEX), value, 0.0)
    return value


@triton.jit
def linked_inputs(tokens, links, INDEX: tl.constexpr, WIDTH: tl.constexpr):
    """What each tap reads for one token of a run. `tokens` start with those before the run."""
    inputs = ()
    for k in tl.static_range(WIDTH):
        inputs += (if_linked(tokens[INDEX + k].to(tl.float32), links, k, INDEX),)
    return inputs
