"""`softmax(scale * q . k[slots]) @ v[slots]`, as an online softmax over each query's slots, with logits in base 2.

A program takes one query, some of the heads that share a key head, and one split of the slots.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, Vector, aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from ..._runtime.plan import Unspecialized
from ..partials import ROW_MAX, ROW_SUM, WIDTH_STEP
from ..vectors import beyond, dot, finite_or_zero, reciprocal_or_one, store_vectors
from .merge import TILE_MAXIMA, QueryHeads, load_sinks, log_sum_exp
from .rows import (
    SCANNED_TILES,
    RowCache,
    Selection,
    decode_rows,
    end_of_real_slots,
    load_chunks,
    load_rows,
    load_slots,
    names_a_row,
    prefetch_rows,
)


class Problem(NamedTuple):
    q: QueryHeads
    k_cache: RowCache
    v_cache: RowCache
    slots: Selection
    sinks: Vector | None
    scale: float
    kv_heads: Unspecialized
    splits: Unspecialized
    split_keys: Unspecialized


class Config(NamedTuple):
    group: int  # heads for each key head
    rows: int
    keys: int
    widths: tuple[int, ...]  # of a key's chunks
    v_widths: tuple[int, ...]
    v_in_k: bool  # the values are the first chunks of the keys
    format: int | None
    read_ahead: bool
    prefetch_bytes: int
    precision: str


class Rows(NamedTuple):
    """A program's."""

    query: Any
    kv_head: Any
    split: Any
    head: Any  # this and the next two have an entry for each row
    exists: Any
    row: Any  # among all of the call's


@triton.jit
def _own_rows(problem, CONFIG: tl.constexpr):
    # Programs that read the same rows of the cache are neighbours, so that L2 serves all but the first.
    ROW_TILES: tl.constexpr = (CONFIG.group + CONFIG.rows - 1) // CONFIG.rows
    member, rest = tl.program_id(0) % ROW_TILES * CONFIG.rows + tl.arange(0, CONFIG.rows), tl.program_id(0) // ROW_TILES
    kv_head, rest = (rest % problem.kv_heads).to(tl.int64), rest // problem.kv_heads
    split, query = rest % problem.splits, (rest // problem.splits).to(tl.int64)
    head = kv_head * CONFIG.group + member
    return Rows(query, kv_head, split, head, member < CONFIG.group, query * problem.kv_heads * CONFIG.group + head)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`tl.zeros` refuses an item of a tuple as a size."""
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _logits(q, keys, real, scale, always, PRECISION: tl.constexpr):
    ROWS: tl.constexpr = q[0].shape[0]
    logits = _zeros(ROWS, real.shape[0])
    if ROWS < 64:
        for i in tl.static_range(len(q)):
            logits = dot(q[i], tl.trans(keys[i]), logits, PRECISION)
        logits = tl.where(real[None, :], logits * scale, float("-inf"))
    else:
        # Where Triton 3.6 sees one wgmma feed another, both warp groups compute all of the first. Scaling each chunk
        # apart, and a branch that is always taken, keep that from it.
        for i in tl.static_range(len(q)):
            logits += dot(q[i], tl.trans(keys[i]), _zeros(ROWS, real.shape[0]), PRECISION) * scale
        if always:
            logits = tl.where(real[None, :], logits, float("-inf"))
    return logits


@triton.jit
def _online_softmax(problem, rows, probs_ptr, partial_ptr, CONFIG: tl.constexpr):
    """Each chunk of the weighted sum of values, then each row's maximum and its sum of weights.

    Given `probs_ptr`, it stores the weights there, and in `partial_ptr` the running maximum after each tile.
    """
    KEYS: tl.constexpr = CONFIG.keys
    k, num_slots, stride = problem.slots.k, problem.slots.num_slots, problem.slots.column_stride
    k_ptr = problem.k_cache.ptr + rows.kv_head * problem.k_cache.head_stride
    v_ptr = problem.v_cache.ptr + rows.kv_head * problem.v_cache.head_stride
    slots_ptr = problem.slots.ptr + rows.query * problem.slots.row_stride

    q_ptr = problem.q.ptr + rows.query * problem.q.query_stride + rows.head * problem.q.head_stride
    q = load_chunks(q_ptr, rows.exists, problem.q.dim_stride, problem.k_cache.DIM, CONFIG.widths)
    start, stop = rows.split * problem.split_keys, tl.minimum((rows.split + 1) * problem.split_keys, k)
    slot, end = load_slots(slots_ptr, stride, start, stop, KEYS), stop
    if probs_ptr is None and problem.split_keys > SCANNED_TILES * KEYS:
        end = end_of_real_slots(slots_ptr, stride, start, stop, num_slots)
    if CONFIG.read_ahead:
        loaded = load_rows(problem.k_cache, k_ptr, slot, num_slots, CONFIG.widths, CONFIG.format)
        slot_ahead = load_slots(slots_ptr, stride, start + KEYS, stop, KEYS)

    # Summing weights across a tile takes barriers, so the short tiles that are read ahead leave it to the end.
    row_max, acc = tl.full([CONFIG.rows], float("-inf"), tl.float32), ()
    row_sum = _zeros(CONFIG.rows, KEYS if CONFIG.read_ahead else 1)
    for i in tl.static_range(len(CONFIG.v_widths)):
        acc += (_zeros(CONFIG.rows, CONFIG.v_widths[i]),)
    if problem.sinks is not None:  # a sink is a key with no value, which the first split has already seen
        row_max = tl.where(rows.split == 0, load_sinks(problem.sinks, rows.head, rows.exists) * LOG2_E, row_max)
        row_sum += tl.where(rows.split == 0, 1.0 / row_sum.shape[1], 0.0)

    for first in runtime_range(start, beyond(start, end), KEYS):
        if CONFIG.read_ahead:
            keys = decode_rows(loaded, CONFIG.widths, CONFIG.format)
            loaded = load_rows(problem.k_cache, k_ptr, slot_ahead, num_slots, CONFIG.widths, CONFIG.format)
            next_slot, slot_ahead = slot_ahead, load_slots(slots_ptr, stride, first + 2 * KEYS, stop, KEYS)
        else:
            next_slot = load_slots(slots_ptr, stride, first + KEYS, stop, KEYS)
            loaded = load_rows(problem.k_cache, k_ptr, slot, num_slots, CONFIG.widths, CONFIG.format)
            keys = decode_rows(loaded, CONFIG.widths, CONFIG.format)

        if CONFIG.prefetch_bytes:  # with shared memory full, Triton asks for the next tile only when this one is done
            prefetch_rows(
                problem.k_cache, k_ptr, problem.slots, slots_ptr, first + KEYS, stop, KEYS, CONFIG.prefetch_bytes
            )
        real = names_a_row(slot, num_slots)
        logits = _logits(q, keys, real, problem.scale * LOG2_E, problem.split_keys > 0, CONFIG.precision)
        if CONFIG.v_in_k:
            values = keys
        else:  # only now, so that they can take the shared memory of the keys
            values = load_rows(problem.v_cache, v_ptr, slot, num_slots, CONFIG.v_widths, CONFIG.format)
            values = decode_rows(values, CONFIG.v_widths, CONFIG.format)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        shift = finite_or_zero(new_max)
        weights, rescale = tl.exp2(logits - shift[:, None]), tl.exp2(row_max - shift)[:, None]
        row_max, new_acc = new_max, ()
        for i in tl.static_range(len(CONFIG.v_widths)):
            new_acc += (dot(weights, values[i], acc[i] * rescale, CONFIG.precision),)
        acc, slot = new_acc, next_slot
        row_sum = row_sum * rescale + (weights if CONFIG.read_ahead else tl.sum(weights, 1, keep_dims=True))
        if probs_ptr is not None:
            column, probs = first + tl.arange(0, KEYS)[None, :], rounded_to(weights, probs_ptr.dtype.element_ty)
            tl.store(probs_ptr + rows.row[:, None] * k + column, probs, mask=rows.exists[:, None] & (column < k))
            tl.store(
                partial_ptr + problem.v_cache.DIM + TILE_MAXIMA + (first - start) // KEYS, row_max, mask=rows.exists
            )
    return acc + (row_max, tl.sum(row_sum, 1))


@triton.jit
def _attend_to_split(problem, partials_ptr, width, probs_ptr, CONFIG: tl.constexpr):
    V_DIM: tl.constexpr = problem.v_cache.DIM
    CHUNKS: tl.constexpr = len(CONFIG.v_widths)
    rows = _own_rows(problem, CONFIG)
    partial_ptr = partials_ptr + (rows.row * problem.splits + rows.split) * aligned(width, WIDTH_STEP)
    sums = _online_softmax(problem, rows, probs_ptr, partial_ptr, CONFIG)
    for i in tl.static_range(CHUNKS):
        store_vectors(partial_ptr, sums[i], rows.exists, i * CONFIG.v_widths[0], 1, V_DIM, CONFIG.v_widths[i])
    tl.store(partial_ptr + V_DIM + ROW_MAX, sums[CHUNKS], mask=rows.exists)
    tl.store(partial_ptr + V_DIM + ROW_SUM, sums[CHUNKS + 1], mask=rows.exists)


@triton.jit
def sparse_attention_kernel(problem, out, lse_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    CHUNKS: tl.constexpr = len(CONFIG.v_widths)
    rows = _own_rows(problem, CONFIG)
    sums = _online_softmax(problem, rows, None, None, CONFIG)
    row_max, row_sum = sums[CHUNKS], sums[CHUNKS + 1]
    out_ptr = out.ptr + rows.query * out.query_stride + rows.head * out.head_stride
    for i in tl.static_range(CHUNKS):
        result, first = sums[i] * reciprocal_or_one(row_sum)[:, None], i * CONFIG.v_widths[0]
        store_vectors(out_ptr, result, rows.exists, first, out.dim_stride, problem.v_cache.DIM, CONFIG.v_widths[i])
    tl.store(lse_ptr + rows.row, log_sum_exp(row_max, row_sum, problem.sinks, rows.head, rows.exists), mask=rows.exists)


@triton.jit(do_not_specialize=["width"])
def sparse_split_kernel(problem, partials_ptr, width, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend_to_split(problem, partials_ptr, width, None, CONFIG)


@triton.jit(do_not_specialize=["width"])
def sparse_split_probs_kernel(problem, partials_ptr, width, probs_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend_to_split(problem, partials_ptr, width, probs_ptr, CONFIG)
