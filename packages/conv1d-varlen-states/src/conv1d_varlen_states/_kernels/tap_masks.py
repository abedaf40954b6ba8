"""Which taps of a run's tokens read a token, and which would cross into another sequence. See runs.py for runs.

Each such fact about a run is an int32, with a bit for each token.
"""

import triton
import triton.language as tl

from .tokens import find_span, follow_span, load_ids


@triton.jit
def is_one_sequence(sequences, span, row, first, PREFIX: tl.constexpr, HISTORY: tl.constexpr, COUNT: tl.constexpr):
    """Whether `COUNT` tokens and the `HISTORY` before them lie in one sequence, and none is in its `PREFIX`."""
    start, end, owned = span
    within = owned & (first - start >= PREFIX) & (first - start >= HISTORY) & (end - first >= COUNT)
    if sequences.ids is not None:
        own = load_ids(sequences.ids, row, first, within)
        index = tl.minimum(tl.arange(0, triton.next_power_of_2(HISTORY + COUNT)), HISTORY + COUNT - 1)
        wanted = tl.where(within, index >= 0, False)  # Triton 3.9's interpreter cannot broadcast this scalar as a mask
        differs = load_ids(sequences.ids, row, first - HISTORY + index, wanted) != own
        within = (own >= 0) & (tl.max(differs.to(tl.int32)) == 0)
    return within


@triton.jit
def has_bit(bits, INDEX: tl.constexpr):
    return (bits >> INDEX) & 1 != 0


@triton.jit
def _bits_from(token, first, offset, DILATION: tl.constexpr):
    """A bit mask for each run, set for its tokens at or after `token`. The runs start at `first + offset`."""
    ahead = tl.minimum(tl.maximum(token - first, 0), 2**30).to(tl.int32) - offset
    return -1 << tl.minimum(tl.maximum(ahead + (DILATION - 1), 0) // DILATION, 31)


@triton.jit
def _as_bits(flags):
    """Flags `[runs, tokens]` as an int32 for each run. A single run gets a scalar, which needs no layout."""
    bits = flags.to(tl.int32) << tl.arange(0, flags.shape[1])[None, :]
    return tl.sum(bits) if flags.shape[0] == 1 else tl.sum(bits, 1)[:, None]


@triton.jit
def _with_same_ids(tap_masks, sequences, row, token, conv):
    exists, narrowed = (token >= 0) & (token < sequences.tokens), ()
    own = load_ids(sequences.ids, row, token, exists)
    for k in tl.static_range(conv.WIDTH):
        read = token - (conv.WIDTH - 1 - k)
        same = (own >= 0) & (load_ids(sequences.ids, row, read, exists & (read >= 0)) == own)
        narrowed += (tap_masks[k] & _as_bits(same),)
    return narrowed


@triton.jit
def _search_each_token(sequences, row, token, conv, PREFIX: tl.constexpr):
    """For a block of one run, search for all its tokens in parallel. In decode, each has a different sequence."""
    begin, _, owned = find_span(sequences, row + token * 0, token)
    tap_masks = ()
    for k in tl.static_range(conv.WIDTH):
        tap_masks += (_as_bits(owned & (token - begin >= max(PREFIX, conv.HISTORY - k * conv.DILATION))),)
    return _as_bits((token < sequences.tokens) & ~(owned & (token - begin < PREFIX))), tap_masks


@triton.jit
def _search_each_sequence(sequences, span, row, first, start, conv, PREFIX: tl.constexpr, REACH: tl.constexpr):
    """For a block of many runs, visit its sequences in turn. It usually has far fewer of them than tokens."""
    offset = (start - first).to(tl.int32)
    token, tap_masks = tl.maximum(first, 0), ()
    stored = _bits_from(token, first, offset, conv.DILATION) & ~_bits_from(
        sequences.tokens, first, offset, conv.DILATION
    )
    for _ in tl.static_range(conv.WIDTH):
        tap_masks += (offset * 0,)
    while token < tl.minimum(first + REACH, sequences.tokens):
        span = follow_span(sequences, span, row, token)
        begin, token, owned = span
        if owned:
            before_end = ~_bits_from(token, first, offset, conv.DILATION)
            past_prefix = before_end & _bits_from(begin + PREFIX, first, offset, conv.DILATION)
            stored &= past_prefix | ~(before_end & _bits_from(begin, first, offset, conv.DILATION))
            found = ()
            for k in tl.static_range(conv.WIDTH):
                reaches = _bits_from(begin + (conv.HISTORY - k * conv.DILATION), first, offset, conv.DILATION)
                found += (tap_masks[k] | past_prefix & reaches,)
            tap_masks = found
    return stored, tap_masks


@triton.jit
def find_tap_masks(
    sequences, span, row, first, start, conv, PREFIX: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr
):
    """For `COUNT` tokens of each run: which this program stores, and for each tap, for which it reads.

    `span` is `find_span` of token `max(first, 0)`. Other programs compute the first `PREFIX` tokens of each
    sequence. The last tap reads the token itself.
    """
    REACH: tl.constexpr = TILE.gap + (COUNT - 1) * conv.DILATION + 1  # the runs lie within so many tokens from `first`
    token = start + tl.arange(0, triton.next_power_of_2(COUNT))[None, :] * conv.DILATION
    if start.shape[0] == 1:
        stored, tap_masks = _search_each_token(sequences, row, token, conv, PREFIX)
    else:
        stored, tap_masks = _search_each_sequence(sequences, span, row, first, start, conv, PREFIX, REACH)
    if sequences.ids is not None:
        tap_masks = _with_same_ids(tap_masks, sequences, row, token, conv)
    return stored & ~(tl.full((), -1, tl.int32) << COUNT), tap_masks


@triton.jit
def if_tap_reads(value, tap_masks, TAP: tl.constexpr, INDEX: tl.constexpr):
    """Zero unless that tap of that token reads, as all do without `tap_masks`. A product would let NaN through."""
    if len(tap_masks) > 0:
        value = tl.where(has_bit(tap_masks[TAP], INDEX), value, 0.0)
    return value


@triton.jit
def taps_that_read(tap_masks, INDEX: tl.constexpr):
    """A flag for each tap of one token, or none if `tap_masks` is empty."""
    flags = ()
    for k in tl.static_range(len(tap_masks)):
        flags += (has_bit(tap_masks[k], INDEX),)
    return flags
