"""The exact top k of each row, found by descending a tree of maxima.

Take a row in groups of neighbours, and rank the groups by their best score, ties going to the first. The top k scores
then lie in the top k groups, since k groups ahead of a score's own would hold k scores ahead of it. So a program picks
k of at most 4k large groups, then k of their quarters, and so on down to single scores. The choices stay in order of
position, and the work hardly depends on the values.

Level n has groups of 4^n scores. Tier t holds the maxima of level 2t, and so serves that level and the next: tier 0
is the row itself. Only rows that need more than two levels have further tiers, which earlier launches put in scratch.
"""

from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import INTERPRETED, aligned, wait_for_earlier_kernels
from .._runtime.device_tables import TABLE_SIZES, find_row, table_arguments
from .._runtime.launch import Launch, ceil_div, strides_of
from .._runtime.memory import Launcher, with_scratch
from .choose import write_best
from .lookup import slots_in_row

# For each K, the most choices that a compiled kernel holds. More warps would spend longer at barriers than they save.
WARPS = {128: 1, 256: 2, 512: 4, 1024: 4, 2048: 8, 4096: 16, 8192: 16}
MAXIMA_TILE = 256
UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of a score that is widened to float32
_SIZES = ["width", "scores_row_stride", "scratch_stride"]


@triton.jit
def _groups(length, level):
    """How many groups of a level hold `length` scores."""
    return ((length - 1) >> (2 * level)) + 1


@triton.jit
def _row_length(lengths_ptr, lengths_stride, query, width):
    if lengths_ptr is None:
        length = width
    else:
        length = tl.minimum(tl.maximum(tl.load(lengths_ptr + query * lengths_stride), 0), width).to(tl.int32)
    return length


@triton.jit
def _tier_in_scratch(scratch_ptr, scratch_stride, query, tier, width):
    """A tier starts about its own width into the query's scratch, which leaves room for the later ones before it."""
    return scratch_ptr + query * aligned(scratch_stride, 16) + (width >> (4 * tier)) // 16 * 16


@triton.jit
def _widened(x):
    if INTERPRETED and x.dtype == tl.bfloat16:  # whose own cast garbles subnormals
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def _load_quads(tier_ptr, stride, quad, length, MAXIMA: tl.constexpr):
    """Entries `4 * quad:4 * quad + 4` of a tier in a row, with -inf past the length, or only the best of each row."""
    # The one quad that the length may cut is read apart, so that the others are read whole and need no test each.
    quad, cut, column = quad[:, None], length // 4, tl.arange(0, 4)[None, :]
    whole = tl.load(tier_ptr + (quad * 4 + column).to(tl.int64) * stride, mask=quad < cut)
    part = tl.load(tier_ptr + (cut * 4 + column).to(tl.int64) * stride, mask=column < length % 4, other=float("-inf"))
    whole, part = _widened(whole), _widened(part)
    if MAXIMA:
        if INTERPRETED:  # `tl.max` passes over NaN, except in Triton 3.4's interpreter
            whole, part = tl.where(whole == whole, whole, float("-inf")), tl.where(part == part, part, float("-inf"))
        whole, part = tl.max(whole, 1, keep_dims=True), tl.max(part)
    return tl.where(quad < cut, whole, tl.where(quad == cut, part, float("-inf")))


@triton.jit
def _load_quarters(tier_ptr, stride, parent, level, length):
    """The best score in each quarter of each parent, a group of the level above."""
    tier_length = _groups(length, level // 2 * 2)
    if level % 2 == 1:
        quad = tl.reshape(parent[:, None] * 4 + tl.arange(0, 4)[None, :], [4 * parent.shape[0]])
        x = tl.reshape(_load_quads(tier_ptr, stride, quad, tier_length, True), [parent.shape[0], 4])
    else:
        x = _load_quads(tier_ptr, stride, parent, tier_length, False)
    return x


@triton.jit(do_not_specialize=[*_SIZES, "tier"])
def maxima_kernel(
    scores_ptr, lengths_ptr, scratch_ptr, tier, width, scores_row_stride, scores_column_stride, lengths_stride,
    scratch_stride, ALIGN: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Fill a tier from the one before."""
    wait_for_earlier_kernels(OVERLAP)
    tiles = tl.cdiv(_groups(width, 2 * tier), TILE)
    query, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE
    length = _groups(_row_length(lengths_ptr, lengths_stride, query, width), 2 * tier - 2)
    if (length > 16 * K) & (first * 16 < length):
        quad = first * 4 + tl.arange(0, TILE * 4)
        if tier > 1:
            tier_ptr = _tier_in_scratch(scratch_ptr, scratch_stride, query, tier - 1, width)
            x = _load_quads(tier_ptr, 1, quad, length, True)
        else:
            row_ptr = scores_ptr + query * aligned(scores_row_stride, ALIGN)
            x = _load_quads(row_ptr, scores_column_stride, quad, length, True)
        entry, best = first + tl.arange(0, TILE), tl.max(tl.reshape(x, [TILE, 4]), 1)
        target_ptr = _tier_in_scratch(scratch_ptr, scratch_stride, query, tier, width)
        tl.store(target_ptr + entry, best, mask=entry * 16 < length)


@triton.jit(do_not_specialize=[*_SIZES, *TABLE_SIZES, "k", "out_row_stride"])
def topk_kernel(
    scores_ptr, lengths_ptr, table_ptr, cu_seqlens_ptr, rows_ptr, out_ptr, scratch_ptr, k, width, scores_row_stride,
    scores_column_stride, lengths_stride, scratch_stride, out_row_stride, out_column_stride, queries, num_requests,
    table_rows, table_width, table_row_stride, table_column_stride, cu_seqlens_stride, rows_stride,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ALIGN: tl.constexpr, UNUSED_BITS: tl.constexpr,
    K: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    scores_ptr, out_ptr = scores_ptr + query * aligned(scores_row_stride, ALIGN), out_ptr + query * out_row_stride
    length = _row_length(lengths_ptr, lengths_stride, query, width)
    if table_ptr is not None:
        row, has_row = find_row(
            query, queries, cu_seqlens_ptr, cu_seqlens_stride, num_requests, rows_ptr, rows_stride, table_rows
        )
    top = 0
    while _groups(length, top) > 4 * K:
        top += 1

    # Each level's choices pass to the next through `out`, because other threads need them.
    column, level, count = tl.arange(0, K), top, 0
    while level >= 0:
        beyond = _groups(length, level + 1)
        parent = tl.load(out_ptr + column.to(tl.int64) * out_column_stride, mask=column < count, other=beyond)
        parent = tl.where(level == top, column, parent)
        # Each branch has loads of its own, since Triton 3.6 cannot compile a choice between two pointers for ROCm.
        if scratch_ptr is not None and level > 1:
            tier_ptr = _tier_in_scratch(scratch_ptr, scratch_stride, query, level // 2, width)
            x = _load_quarters(tier_ptr, 1, parent, level, length)
        else:
            x = _load_quarters(scores_ptr, scores_column_stride, parent, level, length)
        count = write_best(x, parent, k, out_ptr, out_column_stride, UNUSED_BITS, THREADS)
        level -= 1

    out_ptr += column.to(tl.int64) * out_column_stride
    if table_ptr is None:
        tl.store(out_ptr, -1, mask=(column >= count) & (column < k))
    else:
        position = tl.load(out_ptr, mask=column < count, other=-1)
        row_ptr, row_width = table_ptr + row * table_row_stride, tl.where(has_row, table_width, 0)
        slot = slots_in_row(position, row_ptr, row_width, table_column_stride, PAGE_SIZE, PAGE_STRIDE)
        tl.debug_barrier()
        tl.store(out_ptr, slot, mask=column < k)


def plan_topk(
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    k: int,
    out: torch.Tensor,
    page_table: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    page_size: int = 1,
    page_stride: int | None = None,
) -> Launcher:
    queries, width, capacity = len(scores) if k else 0, scores.shape[1], min(size for size in WARPS if size >= k)
    tier_widths = [width]
    while tier_widths[-1] > 16 * capacity:
        tier_widths.append(ceil_div(tier_widths[-1], 16))
    scratch_stride = 32 * ceil_div(tier_widths[1], 16) if tier_widths[1:] else 0
    row: dict[str, Any] = {
        "width": width,
        "scores_row_stride": scores.stride(0),
        "scores_column_stride": scores.stride(1),
        "lengths_stride": strides_of(lengths, 1)[0],
        "scratch_stride": scratch_stride,
        "ALIGN": 4 if scores.stride(0) % 4 == 0 else 1,
        "K": capacity,
    }
    fill_tiers = [
        Launch(maxima_kernel, queries * ceil_div(tier_width, MAXIMA_TILE), tier=tier, TILE=MAXIMA_TILE, **row)
        for tier, tier_width in enumerate(tier_widths)
        if tier
    ]
    descend = Launch(
        topk_kernel,
        queries,
        k=k,
        out_row_stride=out.stride(0),
        out_column_stride=out.stride(1),
        PAGE_SIZE=page_size,
        PAGE_STRIDE=page_stride or page_size,
        UNUSED_BITS=UNUSED_BITS[scores.dtype],
        THREADS=32 * WARPS[capacity],
        num_warps=WARPS[capacity],
        **table_arguments(queries, page_table, cu_seqlens, rows),
        **row,
    )
    no_table = (None,) * 3 if page_table is None else ()
    row_and_scratch = itemgetter(0, 1, -1)

    def topk(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        for fill_tier in fill_tiers:
            fill_tier(row_and_scratch(operands), row_and_scratch(addresses))
        descend(operands[:-2] + no_table + operands[-2:], addresses[:-2] + no_table + addresses[-2:])

    return with_scratch(topk, queries * scratch_stride if fill_tiers else None, scores.dtype, scores.device)
