"""Which taps of a run's tokens read a token, and which would cross into another sequence. See runs.py for runs.

Each such fact about a run is an int32, with a bit for each token.
"""

import triton
import triton.language as tl

from .tokens import find_stretch, load_ids


@triton.jit
def is_one_sequence(sequences, row, first, HEAD: tl.constexpr, HISTORY: tl.constexpr, COUNT: tl.constexpr):
    """Whether `COUNT` tokens and the `HISTORY` before them lie in one sequence, and none is among its first `HEAD`."""
    start, end, owned = find_stretch(sequences, row, first)
    within = owned & (first - start >= HEAD) & (first - start >= HISTORY) & (end - first >= COUNT)
    if sequences.ids is not None:
        own = load_ids(sequences.ids, row, first, within)
        index = tl.minimum(tl.arange(0, triton.next_power_of_2(HISTORY + COUNT)), HISTORY + COUNT - 1)
        differs = load_ids(sequences.ids, row, first - HISTORY + index, within) != own
        within = (own >= 0) & (tl.max(differs.to(tl.int32)) == 0)
    return within


@triton.jit
def has_bit(bits, INDEX: tl.constexpr):
    return (bits >> INDEX) & 1 != 0


@triton.jit
def _bits_from(token, first, offset, DILATION: tl.constexpr):
    """Of the tokens from `token` on, in runs that start at `first + offset`."""
    ahead = tl.minimum(tl.maximum(token - first, 0), 2**30).to(tl.int32) - offset
    return -1 << tl.minimum(tl.maximum(ahead + (DILATION - 1), 0) // DILATION, 31)


@triton.jit
def _with_same_ids(links, sequences, row, start, conv, COUNT: tl.constexpr):
    index = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    token, narrowed = start + index, ()
    exists = (token >= 0) & (token < sequences.tokens)
    own = load_ids(sequences.ids, row, token, exists)
    for k in tl.static_range(conv.WIDTH):
        read = token - (conv.WIDTH - 1 - k)
        same = (own >= 0) & (load_ids(sequences.ids, row, read, exists & (read >= 0)) == own)
        bits = same.to(tl.int32) << index
        narrowed += (links[k] & (tl.sum(bits) if start.shape[0] == 1 else tl.sum(bits, 1)[:, None]),)
    return narrowed


@triton.jit
def find_links(sequences, row, first, start, conv, HEAD: tl.constexpr, COUNT: tl.constexpr, REACH: tl.constexpr):
    """For `COUNT` tokens of each run: which this program stores, and for each tap, for which it reads.

    The runs lie within `REACH` tokens from `first`. Other programs see to the first `HEAD` tokens of each sequence.
    The last tap reads the token itself.
    """
    offset = (first * 0 if start.shape[0] == 1 else start - first).to(tl.int32)  # a scalar needs no layout
    token, links = tl.maximum(first, 0), ()
    stored = _bits_from(token, first, offset, conv.DILATION) & ~_bits_from(
        sequences.tokens, first, offset, conv.DILATION
    )
    for _ in tl.static_range(conv.WIDTH):
        links += (offset * 0,)
    while token < tl.minimum(first + REACH, sequences.tokens):
        begin, token, owned = find_stretch(sequences, row, token)
        if owned:
            before_end = ~_bits_from(token, first, offset, conv.DILATION)
            past_head = before_end & _bits_from(begin + HEAD, first, offset, conv.DILATION)
            stored &= past_head | ~(before_end & _bits_from(begin, first, offset, conv.DILATION))
            found = ()
            for k in tl.static_range(conv.WIDTH):
                reaches = _bits_from(begin + (conv.HISTORY - k * conv.DILATION), first, offset, conv.DILATION)
                found += (links[k] | past_head & reaches,)
            links = found
    if sequences.ids is not None:
        links = _with_same_ids(links, sequences, row, start, conv, COUNT)
    return stored & ~(tl.full((), -1, tl.int32) << COUNT), links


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
        token = tokens[INDEX + k].to(tl.float32)
        if len(links) > 0:  # `if_linked`, which Triton would compile anew for each tap of each token
            token = tl.where((links[k] >> INDEX) & 1 != 0, token, 0.0)
        inputs += (token,)
    return inputs
