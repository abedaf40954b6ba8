"""The convolution of one block of runs, which is most of the work with a pool or without."""

import triton
import triton.language as tl

from .filter import filtered, load_filter
from .links import find_links, if_linked, taps_that_read
from .runs import cuts_a_vector, find_channels, find_runs, is_plain, load_runs, load_vectors, split_program, store_runs
from .tokens import as_float32, find_stretch


@triton.jit
def _convolve_runs(
    x, out, sequences, conv, row, start, channel, stored, links, KEPT_AS: tl.constexpr, HEAD: tl.constexpr,
    CUT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # If a token is in a sequence at all, its last tap reads. Past the head, so do the others.
    tap_links = () if HEAD >= conv.HISTORY and sequences.ids is None else links[:-1]
    FIRST: tl.constexpr = 1 - conv.WIDTH
    PLAIN: tl.constexpr = stored is None
    row_len = sequences.tokens
    vectors = () if CUT else load_vectors(x, row, start, row_len, channel, conv, FIRST, TILE.length, PLAIN, TILE)
    loaded = load_runs(x, vectors, row, start, row_len, channel, conv, FIRST, TILE.length, PLAIN, TILE)
    taps, bias = load_filter(conv, channel)
    tokens, results = as_float32(loaded, KEPT_AS), ()
    for i in tl.static_range(TILE.length):
        result = filtered(tokens[i : i + conv.WIDTH], taps_that_read(tap_links, i), taps, bias, conv.SILU)
        results += (if_linked(result, links, conv.WIDTH - 1, i),)
    store_runs(out, row, start, channel, conv, results, stored, TILE)


@triton.jit
def convolve_block(
    x, out, sequences, conv, program, blocks_in_row, KEPT_AS: tl.constexpr, HEAD: tl.constexpr, TILE: tl.constexpr
):
    """Leave out the first `HEAD` tokens of each sequence. Tokens in no sequence get zeros.

    Tokens are rounded to `KEPT_AS` first, as they would be in a state.
    """
    blocks = blocks_in_row * sequences.total if sequences.cu_seqlens is None else blocks_in_row
    channel_tile, block = split_program(program, blocks, TILE)
    channel, lead = find_channels(x, channel_tile, TILE)
    row, first, start = find_runs(sequences, block, blocks_in_row, lead, conv.DILATION, TILE)
    stretch = find_stretch(sequences, row, tl.maximum(first, 0))
    if TILE.expects_plain and is_plain(sequences, stretch, row, first, conv, HEAD, TILE.length, TILE):
        _convolve_runs(x, out, sequences, conv, row, start, channel, None, (), KEPT_AS, HEAD, False, TILE)
    else:
        stored, links = find_links(sequences, stretch, row, first, start, conv, HEAD, TILE.length, TILE)
        if TILE.vector > 1 and cuts_a_vector(first, sequences.tokens, conv, TILE.length, TILE):
            _convolve_runs(x, out, sequences, conv, row, start, channel, stored, links, KEPT_AS, HEAD, True, TILE)
        elif TILE.runs > 1 or stored != 0:
            _convolve_runs(x, out, sequences, conv, row, start, channel, stored, links, KEPT_AS, HEAD, False, TILE)
