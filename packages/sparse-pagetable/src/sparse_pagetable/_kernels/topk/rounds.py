"""The kernels behind `topk`, `topk_slots` and the engines' names for them.

One program chooses from a row that fits its registers. A longer row is first cut into chunks, and a program for each
passes the chunk's k best on as candidates, in order of position. Such rounds repeat until the candidates fit. The
launches follow from the width of the scores, and a row sits out the rounds that its length does not need.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._engine_topk import cu_seqlens_unless_decode, engine_topk_op
from ..._runtime.device_functions import (
    INTERPRETED,
    Indices,
    free_width_matrix,
    indices_group,
    load_entry,
    runtime_range,
    wait_for_earlier_kernels,
)
from ..._runtime.device_tables import find_row, table_group
from ..._runtime.plan import Launch, Unspecialized, scratch
from ..._runtime.sizes import ceil_div, minimum
from ..._topk import topk_op, topk_slots_op
from ..lookup import page_of, shifted, slots_in_row
from ..tiles import LONGEST_ROW, WRITTEN_CHOICES, TopkTile, chunk_tile, programs_per_row, row_tiles
from .bitmaps import load_tile
from .radix import choose_best
from .shared_memory import allocate, list_places, listed_places

UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of a score that is widened to float32
_LONGEST_ROW = tl.constexpr(LONGEST_ROW)
_WRITTEN = tl.constexpr(WRITTEN_CHOICES)


class Scores(NamedTuple):
    ptr: Unspecialized  # which also keeps Triton from giving a thread neighbouring scores
    width: Unspecialized
    row_stride: Unspecialized
    column_stride: int
    starts: Indices | None
    lengths: Indices | None
    UNUSED_BITS: int
    # The engines' conventions, which `engine_topk_op` describes.
    RANKS_ALL: bool = False
    LENGTHS_ARE_ENDS: bool = False
    NEXT_N: int = 1


class Candidates(NamedTuple):
    """float32 scratch. A query has `room` scores and then their positions, and the rounds take turns at two places."""

    ptr: Unspecialized
    room: Unspecialized
    second_place: Unspecialized
    CHUNK: int


@triton.jit
def _row_span(scores, query):
    """The first column that a query ranks, and how many."""
    start, length = 0, scores.width
    if scores.lengths is not None:
        length = tl.maximum(load_entry(scores.lengths, query // scores.NEXT_N), 0)
        if scores.NEXT_N > 1:
            length = tl.maximum(length - (scores.NEXT_N - 1 - query % scores.NEXT_N), 0)
        length = tl.minimum(length, scores.width).to(tl.int32)
    if scores.starts is not None:
        start = load_entry(scores.starts, query)
        start = tl.where((start >= 0) & (start < scores.width), start, scores.width).to(tl.int32)
        if scores.LENGTHS_ARE_ENDS:
            length = tl.maximum(length - start, 0)
        else:
            length = tl.minimum(length, scores.width - start)
    return start, length


@triton.jit
def _passed_on(length, k, CHUNK: tl.constexpr):
    """How many candidates a round makes of `length` scores."""
    return length // CHUNK * k + tl.minimum(length % CHUNK, k)


@triton.jit
def _candidates_after(rounds, candidates, query):
    return candidates.ptr + query * 2 * candidates.room + (rounds - 1) % 2 * candidates.second_place


@triton.jit
def _widened(x):
    if INTERPRETED and x.dtype == tl.bfloat16:  # whose own cast garbles subnormals
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def _choose_from(
    scores, candidates, query, start, rounds, first, count, k, address, TILE: tl.constexpr, WORD: tl.constexpr
):
    # Each branch has loads of its own, since Triton 3.6 cannot compile a choice between two pointers for ROCm.
    if candidates is not None and rounds > 0:
        x = load_tile(_candidates_after(rounds, candidates, query) + first, 1, count, TILE.threads, WORD)
    else:
        row_ptr = scores.ptr + query * scores.row_stride + tl.cast(start + first, tl.int64) * scores.column_stride
        x = _widened(load_tile(row_ptr, scores.column_stride, count, TILE.threads, WORD))
    if scores.RANKS_ALL:  # the tile's padding comes last, so it then loses every tie with a real -inf
        k = tl.minimum(k, count)
    return choose_best(x, k, address, TILE.digit_bits, scores.UNUSED_BITS, scores.RANKS_ALL)


@triton.jit
def _positions(candidates, query, rounds, index, exists):
    """Of the scores at these indices among those that are left after some rounds, or -1."""
    position = tl.where(exists, index, -1)
    if candidates is not None and rounds > 0:
        positions_ptr = (_candidates_after(rounds, candidates, query) + candidates.room).to(tl.pointer_type(tl.int32))
        position = tl.load(positions_ptr + index, mask=exists, other=-1)
    return position


@triton.jit
def _pass_on(scores, candidates, query, start, rounds, chunk, length, k, TILE: tl.constexpr):
    """Store a chunk's k best as candidates. In place of a score that is never chosen, it passes on -inf."""
    first = chunk * candidates.CHUNK
    count = length - first
    address = allocate(2**TILE.digit_bits) if TILE.in_ptx else None
    if 32 * TILE.threads == _LONGEST_ROW and count <= 8 * TILE.threads:  # a row's last chunk may be short
        best = _choose_from(scores, candidates, query, start, rounds, first, count, k, address, TILE, 8)
    else:
        best = _choose_from(scores, candidates, query, start, rounds, first, count, k, address, TILE, 32)
    list_places(best, address)
    next_ptr = _candidates_after(rounds + 1, candidates, query) + chunk * k
    positions_ptr = (next_ptr + candidates.room).to(tl.pointer_type(tl.int32))
    passed_on = tl.minimum(count, k)
    for first_column in runtime_range(0, passed_on, _WRITTEN):
        column = first_column + tl.arange(0, _WRITTEN)
        index, exists = first + listed_places(best, column, address), column < best.count
        if rounds > 0:
            x = tl.load(_candidates_after(rounds, candidates, query) + index, mask=exists, other=float("-inf"))
        else:
            score_ptr = scores.ptr + query * scores.row_stride + (start + index).to(tl.int64) * scores.column_stride
            x = _widened(tl.load(score_ptr, mask=exists, other=float("-inf")))
        position = _positions(candidates, query, rounds, index, exists)
        tl.store(next_ptr + column, x, mask=column < passed_on)
        tl.store(positions_ptr + column, position, mask=column < passed_on)


@triton.jit(do_not_specialize=["k", "rounds", "per_row"])
def candidates_kernel(scores, candidates, k, rounds, per_row, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """One more round, after `rounds` earlier ones. A row's `per_row` programs take its chunks in turn."""
    wait_for_earlier_kernels(OVERLAP)
    query = (tl.program_id(0) // per_row).to(tl.int64)
    start, length = _row_span(scores, query)
    for _ in runtime_range(rounds):
        length = _passed_on(length, k, candidates.CHUNK)
    chunks = tl.where(length > _LONGEST_ROW, tl.cdiv(length, candidates.CHUNK), 0)
    for chunk in runtime_range(tl.program_id(0) % per_row, chunks, per_row):
        _pass_on(scores, candidates, query, start, rounds, chunk, length, k, TILE)
        tl.debug_barrier()  # the next chunk clears the shared memory that this one's places are read from


@triton.jit
def _store_row(out, query, column, chosen, k):
    tl.store(out.ptr + query * out.row_stride + column.to(tl.int64) * out.column_stride, chosen, mask=column < k)


@triton.jit
def _write_best(scores, candidates, out, k, offsets, table, queries, positions, PAGE: tl.constexpr, TILE: tl.constexpr):
    """Write a query's best positions, plus any offset, or given a table their slots."""
    query, rounds = tl.program_id(0).to(tl.int64), 0
    start, length = _row_span(scores, query)
    if offsets is not None:
        offset = load_entry(offsets, query)
    address = allocate(2**TILE.digit_bits) if TILE.in_ptx else None
    if PAGE is not None:
        row, has_row = find_row(table, query, queries)
    if candidates is not None:
        while length > _LONGEST_ROW:
            length, rounds = _passed_on(length, k, candidates.CHUNK), rounds + 1
    if TILE.shortest is not None:
        if (length < TILE.shortest) | (length > TILE.size):
            return

    # The work follows the length, because engines give scores as wide as their longest context.
    if length <= 8 * TILE.threads:
        best = _choose_from(scores, candidates, query, start, rounds, 0, length, k, address, TILE, 8)
    elif 32 * TILE.threads == _LONGEST_ROW and length <= 16 * TILE.threads:
        best = _choose_from(scores, candidates, query, start, rounds, 0, length, k, address, TILE, 16)
    else:
        best = _choose_from(scores, candidates, query, start, rounds, 0, length, k, address, TILE, 32)
    list_places(best, address)
    for first_column in runtime_range(0, k, _WRITTEN):
        column = first_column + tl.arange(0, _WRITTEN)
        chosen = _positions(candidates, query, rounds, listed_places(best, column, address), column < best.count)
        if positions is not None:
            _store_row(positions, query, column, chosen, k)
        if offsets is not None:
            chosen = shifted(chosen, offset)
        if PAGE is not None:
            chosen = slots_in_row(chosen, table, row, has_row, PAGE)
        _store_row(out, query, column, chosen, k)


@triton.jit(do_not_specialize=["k"])
def topk_kernel(scores, candidates, out, k, offsets, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _write_best(scores, candidates, out, k, offsets, None, None, None, None, TILE)


@triton.jit(do_not_specialize=["k", "queries"])
def topk_slots_kernel(
    scores, candidates, out, k, table, queries, positions, PAGE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    _write_best(scores, candidates, out, k, None, table, queries, positions, PAGE, TILE)


def _scores_group(
    scores: torch.Tensor, starts: torch.Tensor | None, lengths: torch.Tensor | None, **conventions: Any
) -> Scores:
    spans, (row_stride, column_stride) = (indices_group(starts), indices_group(lengths)), scores.stride()
    return Scores(scores, scores.shape[1], row_stride, column_stride, *spans, UNUSED_BITS[scores.dtype], **conventions)


def _plan_rounds(kernel: Any, scores: Scores, k: int, out: torch.Tensor, **others: Any) -> list[Launch]:
    """A launch for each round, then `kernel`, which also takes the `others`."""
    if not k:
        return []
    (queries, width), device = scores.ptr.shape, out.device

    def launch(kernel: Any, programs: int, tile: TopkTile, **arguments: Any) -> Launch:
        options = {"num_warps": tile.num_warps, "maxnreg": tile.registers}
        return Launch(kernel, programs, scores=scores, k=k, TILE=tile, **arguments, **options)

    launches, candidates = [], None
    if width > LONGEST_ROW:
        tile = chunk_tile(queries, width, k, device)
        counts = [width]  # before each round, and after the last
        while counts[-1] > LONGEST_ROW:
            counts.append(counts[-1] // tile.size * k + minimum(counts[-1] % tile.size, k))
        room = sum(counts[1:3])
        candidates = Candidates(scratch("candidates", queries * 2 * room, torch.float32), room, counts[1], tile.size)
        for rounds, count in enumerate(counts[:-1]):
            each = programs_per_row(queries, ceil_div(count, tile.size), tile, device)
            launches.append(
                launch(candidates_kernel, queries * each, tile, candidates=candidates, rounds=rounds, per_row=each)
            )
    result = free_width_matrix(out)
    tiles = row_tiles(queries, width, scores.starts is not None or scores.lengths is not None, device)
    return launches + [launch(kernel, queries, tile, candidates=candidates, out=result, **others) for tile in tiles]


@topk_op.plan
def plan_topk(
    scores: torch.Tensor, k: int, starts: torch.Tensor | None, lengths: torch.Tensor | None, out: torch.Tensor
) -> list[Launch]:
    return _plan_rounds(topk_kernel, _scores_group(scores, starts, lengths), k, out, offsets=None)


@topk_slots_op.plan
def plan_topk_slots(
    scores: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    starts: torch.Tensor | None,
    lengths: torch.Tensor | None,
    out: torch.Tensor,
) -> list[Launch]:
    table, page = table_group(page_table, cu_seqlens, rows), page_of(page_size, page_stride)
    ranked, queries = _scores_group(scores, starts, lengths), scores.shape[0]
    return _plan_rounds(topk_slots_kernel, ranked, k, out, table=table, queries=queries, positions=None, PAGE=page)


@engine_topk_op.plan
def plan_engine_topk(
    scores: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    lengths: torch.Tensor,
    lengths_are_ends: bool,
    next_n: int,
    offsets: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    positions: torch.Tensor | None,
    out: torch.Tensor,
) -> list[Launch]:
    ranked = _scores_group(scores, starts, lengths, RANKS_ALL=True, LENGTHS_ARE_ENDS=lengths_are_ends, NEXT_N=next_n)
    if page_table is None:
        return _plan_rounds(topk_kernel, ranked, k, out, offsets=indices_group(offsets))
    queries, page = scores.shape[0], page_of(page_size, None)
    table = table_group(page_table, cu_seqlens_unless_decode(cu_seqlens, starts, queries), rows)
    second = free_width_matrix(positions)
    return _plan_rounds(topk_slots_kernel, ranked, k, out, table=table, queries=queries, positions=second, PAGE=page)
