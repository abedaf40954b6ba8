"""The convolution of one block of runs, which is most of the work with a pool or without."""

import triton
import triton.language as tl

from .filter import filtered, load_filter
from .links import find_links, if_linked, linked_inputs
from .runs import find_channels, find_runs, is_plain, load_runs, store_runs
from .tokens import in_dtype


@triton.jit
def _results(loaded, conv, taps, bias, links, KEPT_AS: tl.constexpr, ALL_TAPS_READ: tl.constexpr):
    tokens, results = (), ()
    for i in tl.static_range(len(loaded)):
        tokens += (in_dtype(loaded[i], KEPT_AS),)
    for i in tl.static_range(len(loaded) - conv.WIDTH + 1):
        result = filtered(linked_inputs(tokens, () if ALL_TAPS_READ else links, i, conv.WIDTH), taps, bias, conv.SILU)
        results += (if_linked(result, links, conv.WIDTH - 1, i),)
    return results


@triton.jit
def convolve_block(
    x, out, sequences, conv, program, blocks_in_row, KEPT_AS: tl.constexpr, HEAD: tl.constexpr, TILE: tl.constexpr
):
    """Leave out the first `HEAD` tokens of each sequence. Tokens in no sequence get zeros.

    Tokens are rounded to `KEPT_AS` first, as they would be in a state.
    """
    FIRST: tl.constexpr = 1 - conv.WIDTH
    channel, lead = find_channels(x, program % TILE.channel_tiles, TILE)
    row, first, start = find_runs(sequences, program // TILE.channel_tiles, blocks_in_row, lead, conv.DILATION, TILE)
    taps, bias = load_filter(conv, channel)
    if TILE.expects_plain:  # its tokens are on their way while it finds out
        early = load_runs(x, row, first, start, sequences.tokens, channel, conv, FIRST, TILE.length, True, TILE)
    if TILE.expects_plain and is_plain(sequences, row, first, conv, HEAD, TILE.length, TILE):
        store_runs(out, row, start, channel, conv, _results(early, conv, taps, bias, (), KEPT_AS, True), None, TILE)
    else:
        stored, links = find_links(sequences, row, start, conv, HEAD, TILE.length)
        if TILE.runs > 1 or stored != 0:
            loaded = load_runs(x, row, first, start, sequences.tokens, channel, conv, FIRST, TILE.length, False, TILE)
            results = _results(loaded, conv, taps, bias, links, KEPT_AS, HEAD >= conv.HISTORY and sequences.ids is None)
            store_runs(out, row, start, channel, conv, results, stored, TILE)
