"""`softmax(logits) @ v` in one pass over the keys, with a running peak and total, then the probabilities in another.

A program takes a tile of rows, and writes whichever results have a pointer. `stats` are each row's peak and
normaliser. With `splits`, it takes a share of the keys: it leaves its first pass in `shares` for the merge, and a
later launch makes the second pass from the merged stats. PADDING says that the mask is one boolean row for each
batch entry.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .blocks import LOG2_E, dot, dot_vectors, load_vectors, rows_from, store_vectors, tile_start
from .logits import LOWEST_PEAK, logits_of, normaliser, probability_of, unpadded_keys, visible_keys, weight_of
from .matrices import key_tile, matrix_rows, store_tile
from .shares import PEAK, TOTAL, merged
from .tiles import matrix_strides


@triton.jit
def _share_of(start, end, split, splits, KEYS: tl.constexpr):
    if splits is not None:
        share = tl.cdiv(end - start, splits * KEYS) * KEYS
        start, end = start + split * share, tl.minimum(start + (split + 1) * share, end)
    return start, end


@triton.jit
def _in_registers(queries):
    """The same values as the result of a product, which Hopper then reads from registers and not shared memory."""
    ROWS: tl.constexpr = queries.shape[0]
    DIM: tl.constexpr = queries.shape[1]
    nothing = tl.zeros([ROWS, 16], queries.dtype), tl.zeros([16, DIM], queries.dtype)
    return tl.dot(nothing[0], nothing[1], queries.to(tl.float32)).to(queries.dtype)


@triton.jit
def _running_totals(totals, decay, weights):
    """Four threads share a row. Each keeps a total of its own, so that the loop need not add across them."""
    ROWS: tl.constexpr = weights.shape[0]
    KEYS: tl.constexpr = weights.shape[1]
    # The same `decay`, in the registers where the totals are. Triton 3.4 would move it there through shared memory.
    decay = tl.max(tl.max(tl.broadcast_to(decay, ROWS, KEYS).reshape(ROWS, KEYS // 8, 4, 2), 3), 1)
    return totals * decay + tl.sum(tl.sum(weights.reshape(ROWS, KEYS // 8, 4, 2), 3), 1)


@triton.jit
def _store_zeros(probs_ptr, row, exists, start, end, k_len, KEYS: tl.constexpr, ALIGN: tl.constexpr):
    """In the tiles that start within this range."""
    zeros = tl.zeros([row.shape[0], KEYS], tl.float32)
    for tile in runtime_range(tl.cdiv(start, KEYS), tl.cdiv(end, KEYS)):
        store_tile(probs_ptr, row * k_len, exists, tile * KEYS, k_len, zeros, 2, ALIGN)


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", "offset", "window", "splits", *matrix_strides("mask")])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, mask_ptr, alibi_ptr, sinks_ptr, out_ptr, probs_ptr, stats_ptr, shares_ptr,
    scale, unit, softcap, window, offset, q_len, k_len, kv_heads, splits, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride, alibi_stride, sinks_stride, out_strides,
    CAUSAL: tl.constexpr, PADDING: tl.constexpr, WHOLE_TILES: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, MASK_RUN: tl.constexpr, PROBS_RUN: tl.constexpr, ALIGN: tl.constexpr,
    MASK_STAGES: tl.constexpr, Q_IN_REGISTERS: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    V_TILES: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK if V_DIM else 1
    tile, first_column, split = tl.program_id(0) // V_TILES, tl.program_id(0) % V_TILES * V_BLOCK, 0
    if splits is not None:
        tile, split = tile // splits, tile % splits
    k_len = aligned(k_len, ALIGN)
    batch, kv_head, first_row = tile_start(tile, q_len, kv_heads, GROUP, ROWS)
    head, query = rows_from(first_row, kv_head, GROUP, ROWS)
    row, exists = (batch * kv_heads * GROUP + head) * q_len + query, query < q_len
    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    held = load_vectors(query_ptr, exists, 0, q_strides[3], DIM, DIM_BLOCK)
    if Q_IN_REGISTERS:
        held = _in_registers(held)
    queries = (query_ptr, exists, q_strides[3], held)
    k_ptr += batch * k_strides[0] + kv_head * k_strides[2]

    lowest = (first_row // GROUP).to(tl.int32) + offset
    highest = ((first_row + ROWS - 1) // GROUP).to(tl.int32) + offset
    positions, options = (query.to(tl.int32) + offset, lowest, highest), (k_len, scale, softcap, window)
    start, end = visible_keys(lowest, highest, k_len, window, CAUSAL, KEYS)
    slope, mask = None, None
    if alibi_ptr is not None:
        slope = tl.load(alibi_ptr + head * alibi_stride).to(tl.float32)
    if PADDING:
        mask_ptr += batch * aligned(mask_batch_stride, ALIGN)
        start, end, clear = unpadded_keys(mask_ptr, mask_key_stride, start, end, k_len, KEYS)
        mask = (mask_ptr + tl.zeros([1], tl.int32), tl.full([1], 1, tl.int1), mask_key_stride, clear[0], clear[1])
    elif mask_ptr is not None:
        mask_ptr += matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, ALIGN)
        mask = (mask_ptr, exists, mask_key_stride)

    if splits is not None and shares_ptr is None:
        peak, factor = tl.load(stats_ptr + 2 * row, mask=exists), tl.load(stats_ptr + 2 * row + 1, mask=exists)
    else:
        peak, totals = tl.full([ROWS], LOWEST_PEAK, tl.float32), tl.zeros([ROWS, 4], tl.float32)
        sums = tl.zeros([ROWS, V_BLOCK], tl.float32)
        if V_DIM:
            v_ptr += batch * v_strides[0] + kv_head * v_strides[2]
        low, high = _share_of(start, end, split, splits, KEYS)
        # If the loop could be skipped, Hopper's assembler might wait for each matrix instruction in turn.
        high = tl.maximum(high, low + 1)
        tl.assume(high > low)
        for first in runtime_range(low, high, KEYS, num_stages=MASK_STAGES):
            key_ptr, key_exists = key_tile(k_ptr, k_strides[1], first, k_len, KEYS, MASK_RUN, WHOLE_TILES)
            products = dot_vectors(queries, (key_ptr, key_exists, k_strides[3], None), DIM, DIM_BLOCK, PRECISION)
            logits = logits_of(products, first, positions, slope, mask, options, CAUSAL, WHOLE_TILES, MASK_RUN)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = weight_of(logits, new_peak[:, None], unit), weight_of(peak, new_peak, unit)[:, None]
            peak, totals = new_peak, _running_totals(totals, decay, weights)
            if V_DIM:
                value_ptr, key_exists = key_tile(v_ptr, v_strides[1], first, k_len, KEYS, MASK_RUN, WHOLE_TILES)
                values = load_vectors(value_ptr, key_exists, first_column, v_strides[3], V_DIM, V_BLOCK)
                sums = dot(weights, values, sums * decay, PRECISION)

        total = tl.sum(totals, 1)
        if shares_ptr is not None:
            shares_ptr += (row * splits + split) * WIDTH
            if V_DIM:
                store_vectors(shares_ptr, sums, exists, first_column, 1, V_DIM, V_BLOCK)
            tl.store(shares_ptr + V_DIM + PEAK, peak, mask=tl.where(first_column == 0, exists, False))
            tl.store(shares_ptr + V_DIM + TOTAL, total, mask=tl.where(first_column == 0, exists, False))
        else:
            factor = normaliser(peak, total, unit, sinks_ptr, head * sinks_stride)
            if V_DIM:
                out_ptr += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
                store_vectors(out_ptr, sums * factor[:, None], exists, first_column, out_strides[3], V_DIM, V_BLOCK)
            if stats_ptr is not None:
                tl.store(stats_ptr + 2 * row, peak, mask=exists)
                tl.store(stats_ptr + 2 * row + 1, factor, mask=exists)

    if probs_ptr is not None:
        low, high = _share_of(k_len * 0, tl.where(first_column == 0, k_len, 0), split, splits, KEYS)
        start, end = tl.minimum(tl.maximum(start, low), high), tl.minimum(tl.maximum(end, low), high)
        for first in runtime_range(start, end, KEYS, num_stages=MASK_STAGES):
            first = tl.multiple_of(first, KEYS)
            key_ptr, key_exists = key_tile(k_ptr, k_strides[1], first, k_len, KEYS, PROBS_RUN, WHOLE_TILES)
            products = dot_vectors(queries, (key_ptr, key_exists, k_strides[3], None), DIM, DIM_BLOCK, PRECISION)
            logits = logits_of(products, first, positions, slope, mask, options, CAUSAL, WHOLE_TILES, PROBS_RUN)
            probs = probability_of(logits, peak[:, None], factor[:, None], unit, probs_ptr.dtype.element_ty)
            store_tile(probs_ptr, row * k_len, exists, first, k_len, probs, PROBS_RUN, ALIGN)
        if window is not None or PADDING:
            _store_zeros(probs_ptr, row, exists, low, start, k_len, KEYS, ALIGN)
        if CAUSAL or PADDING:
            _store_zeros(probs_ptr, row, exists, end, high, k_len, KEYS, ALIGN)


@triton.jit(do_not_specialize=["q_len", "heads", "splits"])
def merge_kernel(
    shares_ptr, sinks_ptr, out_ptr, stats_ptr, unit, q_len, heads, splits, sinks_stride, out_strides,
    V_DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    TILES: tl.constexpr = (V_DIM + COLUMNS - 1) // COLUMNS if V_DIM else 1
    row, first_column = tl.program_id(0) // TILES, tl.program_id(0) % TILES * COLUMNS
    batch, head, query = (row // q_len // heads).to(tl.int64), (row // q_len % heads).to(tl.int64), row % q_len
    row_ptr = shares_ptr + row.to(tl.int64) * splits * WIDTH
    peak, total, sums = merged(row_ptr, splits, WIDTH, first_column, unit * LOG2_E, V_DIM, SPLITS, COLUMNS)
    factor = normaliser(peak, total, unit, sinks_ptr, head * sinks_stride)
    if V_DIM:
        column = first_column + tl.arange(0, COLUMNS).to(tl.int64)
        out_ptr += batch * out_strides[0] + query.to(tl.int64) * out_strides[1] + head * out_strides[2]
        result = rounded_to(sums * factor, out_ptr.dtype.element_ty)
        tl.store(out_ptr + column * out_strides[3], result, mask=column < V_DIM)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, peak, mask=first_column == 0)
        tl.store(stats_ptr + 2 * row + 1, factor, mask=first_column == 0)
