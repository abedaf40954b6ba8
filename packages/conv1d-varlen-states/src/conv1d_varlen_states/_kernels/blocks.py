"""The convolution of one block of runs, which is most of the work with a pool or without."""

import triton
import triton.language as tl

from .filter import filtered, load_filter
from .runs import cuts_a_vector, find_channels, find_runs, is_plain, load_runs, load_vectors, split_program, store_runs
from .tap_masks import find_tap_masks, if_tap_reads, taps_that_read
from .tokens import as_float32, find_span


@triton.jit
def _convolve_runs(
    x, out, sequences, conv, row, start, channel, stored, tap_masks, KEPT_AS: tl.constexpr, PREFIX: tl.constexpr,
    CUT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # If a token is in a sequence at all, its last tap reads. Past the prefix, so do the others.
    earlier_masks = () if PREFIX >= conv.HISTORY and sequences.ids is None else tap_masks[:-1]
    FIRST: tl.constexpr = 1 - conv.WIDTH
    PLAIN: tl.constexpr = stored is None
    row_len = sequences.tokens
    vectors = () if CUT else load_vectors(x, row, start, row_len, channel, conv, FIRST, TILE.length, PLAIN, TILE)
    loaded = load_runs(x, vectors, row, start, row_len, channel, conv, FIRST, TILE.length, PLAIN, TILE)
    taps, bias = load_filter(conv, channel)
    tokens, results = as_float32(loaded, KEPT_AS), ()
    for i in tl.static_range(TILE.length):
        result = filtered(tokens[i : i + conv.WIDTH], taps_that_read(earlier_masks, i), taps, bias, conv.SILU)
        results += (if_tap_reads(result, tap_masks, conv.WIDTH - 1, i),)
    store_runs(out, row, start, channel, conv, results, stored, TILE)


@triton.jit
def convolve_block(
    x, out, sequences, conv, program, blocks_in_row, KEPT_AS: tl.constexpr, PREFIX: tl.constexpr, TILE: tl.constexpr
):
    """Leave out the first `PREFIX` tokens of each sequence. Tokens in no sequence get zeros.

    Tokens are rounded to `KEPT_AS` first, as they would be in a state.
    """
    blocks = blocks_in_row * sequences.total if sequences.cu_seqlens is None else blocks_in_row
    channel_tile, block = split_program(program, blocks, TILE)
    channel, lead = find_channels(x, channel_tile, TILE)
    row, first, start = find_runs(sequences, block, blocks_in_row, lead, conv.DILATION, TILE)
    span = find_span(sequences, row, tl.maximum(first, 0))
    if TILE.expects_plain and is_plain(sequences, span, row, first, conv, PREFIX, TILE.length, TILE):
        _convolve_runs(x, out, sequences, conv, row, start, channel, None, (), KEPT_AS, PREFIX, False, TILE)
    else:
        stored, tap_masks = find_tap_masks(sequences, span, row, first, start, conv, PREFIX, TILE.length, TILE)
        if TILE.vector > 1 and cuts_a_vector(first, sequences.tokens, conv, TILE.length, TILE):
            _convolve_runs(x, out, sequences, conv, row, start, channel, stored, tap_masks, KEPT_AS, PREFIX, True, TILE)
        elif TILE.runs > 1 or stored != 0:
            _convolve_runs(
                x, out, sequences, conv, row, start, channel, stored, tap_masks, KEPT_AS, PREFIX, False, TILE
            )
