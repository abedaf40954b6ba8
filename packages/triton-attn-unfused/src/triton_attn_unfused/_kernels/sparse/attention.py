"""`softmax(scale * q . k[slots]) @ v[slots]`, as an online softmax over each query's slots, with logits in base 2.

A program takes one query, some of the heads that share a key head, and one split of the slots.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, Vector, aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from ..._runtime.device_scales import head_scales
from ..._runtime.plan import Unspecialized
from ..cache_rows import RowCache, chunk_zeros, decode_rows, is_real_slot, load_chunks, load_rows, prefetch_rows
from ..online_softmax import base_2_normalizer_of, finite_or_zero, load_sinks, store_lse
from ..partials import ROW_MAX, ROW_SUM, WIDTH_STEP
from ..vectors import QueryHeads, at_least_one, dot, query_pointers, store_vectors
from .merge import LARGEST, TILE_MAXIMA
from .slots import (
    UNSCANNED_TILES,
    Selection,
    end_of_real_slots,
    load_count,
    load_slot_tile,
    probs_columns,
    slots_of,
    split_bounds,
)


class SourceGroup(NamedTuple):
    k_cache: RowCache
    v_cache: RowCache
    slots: Selection
    V_IN_K: bool  # the values are the first chunks of the keys


class Sources(NamedTuple):
    main: SourceGroup
    extra: SourceGroup | None
    COUNT: int


class Problem(NamedTuple):
    q: QueryHeads
    sources: Sources
    sinks: Vector | None
    scale: float
    k: Unspecialized  # of all sources
    kv_heads: Unspecialized
    splits: Unspecialized
    split_keys: Unspecialized


class Config(NamedTuple):
    group: int  # heads for each key head
    rows: int
    keys: int
    v_dim: int
    widths: tuple[int, ...]  # of a key's chunks
    v_widths: tuple[int, ...]
    e4m3_format: int  # from `fp8_format`
    read_ahead: bool
    prefetch: bool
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
def own_rows(problem, CONFIG: tl.constexpr):
    # Programs that read the same rows of the cache are neighbours, so that L2 serves all but the first.
    ROW_TILES: tl.constexpr = (CONFIG.group + CONFIG.rows - 1) // CONFIG.rows
    member, rest = tl.program_id(0) % ROW_TILES * CONFIG.rows + tl.arange(0, CONFIG.rows), tl.program_id(0) // ROW_TILES
    kv_head, rest = (rest % problem.kv_heads).to(tl.int64), rest // problem.kv_heads
    split, query = rest % problem.splits, (rest // problem.splits).to(tl.int64)
    head = kv_head * CONFIG.group + member
    return Rows(query, kv_head, split, head, member < CONFIG.group, query * problem.kv_heads * CONFIG.group + head)


@triton.jit
def _logits(q, keys, real, scale, always, PRECISION: tl.constexpr):
    ROWS: tl.constexpr = q[0].shape[0]
    logits = chunk_zeros(ROWS, real.shape[0])
    if ROWS < 64:
        for i in tl.static_range(len(q)):
            logits = dot(q[i], tl.trans(keys[i]), logits, PRECISION)
        logits = tl.where(real[None, :], logits * scale, float("-inf"))
    else:
        # Where Triton 3.6 sees one wgmma feed another, both warp groups compute all of the first. Scaling each chunk
        # apart, and a branch that is always taken, keep that from it.
        for i in tl.static_range(len(q)):
            logits += dot(q[i], tl.trans(keys[i]), chunk_zeros(ROWS, real.shape[0]), PRECISION) * scale
        if always:
            logits = tl.where(real[None, :], logits, float("-inf"))
    return logits


@triton.jit
def _add_source(problem, source, rows, q, acc, row_max, row_sums, probs_ptr, partial_ptr, CONFIG: tl.constexpr):
    """Continue `_online_softmax`, from the three results that it has so far.

    Given `probs_ptr`, it stores the weights there, and in `partial_ptr` the running maximum after each tile.
    """
    KEYS: tl.constexpr = CONFIG.keys
    num_slots, stride, scale = source.k_cache.pages.num_slots, source.slots.column_stride, problem.scale * LOG2_E
    k_ptr = source.k_cache.ptr + rows.kv_head * source.k_cache.head_stride
    slots_ptr = slots_of(source.slots, rows.query, rows.kv_head)
    if source.k_cache.scaling is not None:
        scale *= head_scales(source.k_cache.scaling, rows.kv_head)

    start, stop = split_bounds(source.slots, rows.split, problem.split_keys)
    slot, end = load_slot_tile(slots_ptr, stride, start, stop, KEYS), stop
    if source.slots.counts is not None:
        stop = tl.minimum(stop, load_count(source.slots, rows.query))
        slot = tl.where(tl.arange(0, KEYS) < stop - start, slot, -1)
        end = stop if probs_ptr is None else end
    elif probs_ptr is None and stop - start > UNSCANNED_TILES * KEYS:
        end = end_of_real_slots(slots_ptr, stride, start, stop, num_slots)
    if CONFIG.read_ahead:
        loaded = load_rows(source.k_cache, k_ptr, slot, CONFIG.widths)
        slot_ahead = load_slot_tile(slots_ptr, stride, start + KEYS, stop, KEYS)
    count = end - start
    if problem.sources.COUNT == 1:
        count = at_least_one(count)

    for done in runtime_range(0, count, KEYS):
        first = start + done
        if CONFIG.read_ahead:
            keys = decode_rows(source.k_cache, loaded, q[0].dtype, CONFIG.widths, CONFIG.e4m3_format)
            loaded = load_rows(source.k_cache, k_ptr, slot_ahead, CONFIG.widths)
            next_slot, slot_ahead = slot_ahead, load_slot_tile(slots_ptr, stride, first + 2 * KEYS, stop, KEYS)
        else:
            next_slot = load_slot_tile(slots_ptr, stride, first + KEYS, stop, KEYS)
            loaded = load_rows(source.k_cache, k_ptr, slot, CONFIG.widths)
            keys = decode_rows(source.k_cache, loaded, q[0].dtype, CONFIG.widths, CONFIG.e4m3_format)

        if CONFIG.prefetch:  # with shared memory full, Triton asks for the next tile only when this one is done
            prefetch_rows(source.k_cache, k_ptr, slots_ptr, stride, first + KEYS, stop, KEYS)
        logits = _logits(q, keys, is_real_slot(slot, num_slots), scale, problem.split_keys > 0, CONFIG.precision)
        if source.V_IN_K:
            values = keys
        else:  # only now, so that they can take the shared memory of the keys
            v_ptr = source.v_cache.ptr + rows.kv_head * source.v_cache.head_stride
            values = load_rows(source.v_cache, v_ptr, slot, CONFIG.v_widths)
            values = decode_rows(source.v_cache, values, q[0].dtype, CONFIG.v_widths, CONFIG.e4m3_format)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        shift = finite_or_zero(new_max)
        weights, rescale, added = tl.exp2(logits - shift[:, None]), tl.exp2(row_max - shift)[:, None], ()
        for i in tl.static_range(len(acc)):
            added += (dot(weights, values[i], acc[i] * rescale, CONFIG.precision),)
        row_sums = row_sums * rescale + (weights if CONFIG.read_ahead else tl.sum(weights, 1, keep_dims=True))
        acc, row_max, slot = added, new_max, next_slot
        if probs_ptr is not None:
            place = source.slots.start + first
            column, columns = probs_columns(problem.sources, place)
            column, probs = column + tl.arange(0, KEYS)[None, :], rounded_to(weights, probs_ptr.dtype.element_ty)
            is_stored = rows.exists[:, None] & (column < columns)
            tl.store(probs_ptr + rows.row[:, None] * problem.k + column, probs, mask=is_stored)
            tile = (place - rows.split * problem.split_keys) // KEYS
            tl.store(partial_ptr + CONFIG.v_dim + TILE_MAXIMA + tile, row_max, mask=rows.exists)

    if source.v_cache.scaling is not None:  # only the first source can have one, so `acc` is all its own
        v_scale, scaled = head_scales(source.v_cache.scaling, rows.kv_head), ()
        for i in tl.static_range(len(acc)):
            scaled += (acc[i] * v_scale,)
        acc = scaled
    return acc, row_max, row_sums


@triton.jit
def _online_softmax(problem, rows, probs_ptr, partial_ptr, CONFIG: tl.constexpr):
    """The chunks of the weighted sum of values, each row's maximum, and its weights in one column or several."""
    q_ptr = query_pointers(problem.q, rows)
    q, acc = load_chunks(q_ptr, rows.exists, problem.q.dim_stride, problem.sources.main.k_cache.DIM, CONFIG.widths), ()
    for i in tl.static_range(len(CONFIG.v_widths)):
        acc += (chunk_zeros(CONFIG.rows, CONFIG.v_widths[i]),)
    row_max = tl.full([CONFIG.rows], float("-inf"), tl.float32)
    # Summing weights across a tile takes barriers, so the short tiles that are read ahead leave it to the end.
    row_sums = chunk_zeros(CONFIG.rows, CONFIG.keys if CONFIG.read_ahead else 1)
    for i in tl.static_range(problem.sources.COUNT):
        acc, row_max, row_sums = _add_source(
            problem, problem.sources[i], rows, q, acc, row_max, row_sums, probs_ptr, partial_ptr, CONFIG
        )
    return acc, row_max, row_sums


@triton.jit
def _attend_to_split(problem, partials_ptr, width, probs_ptr, CONFIG: tl.constexpr):
    rows = own_rows(problem, CONFIG)
    partial_ptr = partials_ptr + (rows.row * problem.splits + rows.split) * aligned(width, WIDTH_STEP)
    acc, row_max, row_sums = _online_softmax(problem, rows, probs_ptr, partial_ptr, CONFIG)
    for i in tl.static_range(len(acc)):
        store_vectors(partial_ptr, acc[i], rows.exists, i * CONFIG.v_widths[0], 1, CONFIG.v_dim, CONFIG.v_widths[i])
    tl.store(partial_ptr + CONFIG.v_dim + ROW_MAX, row_max, mask=rows.exists)
    tl.store(partial_ptr + CONFIG.v_dim + ROW_SUM, tl.sum(row_sums, 1), mask=rows.exists)
    if probs_ptr is None:
        tl.store(partial_ptr + CONFIG.v_dim + LARGEST, row_max, mask=rows.exists)


@triton.jit
def sparse_attention_kernel(problem, out, lse_outputs, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    rows = own_rows(problem, CONFIG)
    sink = load_sinks(problem.sinks, rows.head, rows.exists)
    acc, row_max, row_sums = _online_softmax(problem, rows, None, None, CONFIG)
    row_sum = tl.sum(row_sums, 1)
    normalizer = base_2_normalizer_of(row_max, row_sum, problem.sinks, sink)[:, None]
    out_ptr = query_pointers(out, rows)
    for i in tl.static_range(len(acc)):
        result, first = acc[i] * normalizer, i * CONFIG.v_widths[0]
        store_vectors(out_ptr, result, rows.exists, first, out.dim_stride, CONFIG.v_dim, CONFIG.v_widths[i])
    store_lse(lse_outputs, rows.row, rows.exists, row_max, row_sum, row_max, problem.sinks, sink)


@triton.jit(do_not_specialize=["width"])
def sparse_split_kernel(problem, partials_ptr, width, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend_to_split(problem, partials_ptr, width, None, CONFIG)


@triton.jit(do_not_specialize=["width"])
def sparse_split_probs_kernel(problem, partials_ptr, width, probs_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend_to_split(problem, partials_ptr, width, probs_ptr, CONFIG)
