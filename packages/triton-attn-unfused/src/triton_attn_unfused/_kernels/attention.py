"""`softmax(logits) @ v` for a tile of rows, and whichever other results have a pointer.

The output alone takes one pass over the keys. With probabilities, a first pass finds each row's stats (a peak and a
normaliser), and a second writes them and weighs the values.

With `splits`, a program takes a share of the keys and leaves its sums in `shares` for the merge. A later launch then
writes the probabilities from the merged stats.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import LOG2_E, aligned, rounded_to, wait_for_earlier_kernels
from .blocks import load_vectors, rows_from, store_vectors, tile_start
from .logits import normaliser, unpadded_keys, visible_keys
from .matrices import matrix_rows
from .passes import guess_total, stream, write_probs, write_zeros
from .shares import PEAK, TOTAL, merged
from .tiles import matrix_strides


@triton.jit
def _share_of(start, end, split, splits, KEYS: tl.constexpr):
    if splits is not None:
        share = tl.cdiv(end - start, splits * KEYS) * KEYS
        start, end = start + split * share, tl.minimum(start + (split + 1) * share, end)
    return start, end


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", "offset", "window", "splits", *matrix_strides("mask")])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, mask_ptr, alibi_ptr, sinks_ptr, out_ptr, probs_ptr, stats_ptr, shares_ptr,
    scale, unit, softcap, window, offset, q_len, k_len, kv_heads, splits, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride, alibi_stride, sinks_stride, out_strides,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDING: tl.constexpr, GUESS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    V_TILES: tl.constexpr = (SHAPE.v_dim + SHAPE.v_block - 1) // SHAPE.v_block if SHAPE.v_dim else 1
    tile, column, split = tl.program_id(0) // V_TILES, tl.program_id(0) % V_TILES * SHAPE.v_block, 0
    if splits is not None:
        tile, split = tile // splits, tile % splits
    k_len = aligned(k_len, SHAPE.align)
    batch, kv_head, first_row = tile_start(tile, q_len, kv_heads, GROUP, SHAPE.rows)
    head, query = rows_from(first_row, kv_head, GROUP, SHAPE.rows)
    row, exists = (batch * kv_heads * GROUP + head) * q_len + query, query < q_len
    owned = tl.where(column == 0, exists, False)  # of the programs that share wide values, the first writes the rest

    query_ptr = q_ptr + batch * q_strides[0] + query * q_strides[1] + head * q_strides[2]
    held = load_vectors(query_ptr, exists, 0, q_strides[3], SHAPE.dim, SHAPE.dim_block)
    queries = (query_ptr, exists, q_strides[3], held)
    keys, values = (k_ptr + batch * k_strides[0] + kv_head * k_strides[2], k_strides[1], k_strides[3]), None
    if SHAPE.v_dim:
        values = (v_ptr + batch * v_strides[0] + kv_head * v_strides[2], v_strides[1], v_strides[3])

    lowest = (first_row // GROUP).to(tl.int32) + offset
    highest = ((first_row + SHAPE.rows - 1) // GROUP).to(tl.int32) + offset
    options = (k_len, query.to(tl.int32) + offset, lowest, highest, scale, softcap, window)
    start, end = visible_keys(lowest, highest, k_len, window, SHAPE.causal, SHAPE.first_keys)
    slope, mask = None, None
    if alibi_ptr is not None:
        slope = tl.load(alibi_ptr + head * alibi_stride).to(tl.float32)
    if PADDING:  # the mask is one boolean row for each batch entry
        mask_ptr += batch * aligned(mask_batch_stride, SHAPE.align)
        start, end, clear = unpadded_keys(mask_ptr, mask_key_stride, start, end, k_len, SHAPE.first_keys)
        mask = (mask_ptr + tl.zeros([1], tl.int32), tl.full([1], 1, tl.int1), mask_key_stride, clear[0], clear[1])
    elif mask_ptr is not None:
        mask_ptr += matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, SHAPE.align)
        mask = (mask_ptr, exists, mask_key_stride)

    if shares_ptr is not None:
        start, end = _share_of(start, end, split, splits, SHAPE.keys)
        peak, total, sums = stream(start, end, queries, keys, values, column, slope, mask, options, unit, SHAPE)
        shares_ptr += (row * splits + split) * WIDTH
        store_vectors(shares_ptr, sums, exists, column, 1, SHAPE.v_dim, SHAPE.v_block)
        tl.store(shares_ptr + SHAPE.v_dim + PEAK, peak, mask=owned)
        tl.store(shares_ptr + SHAPE.v_dim + TOTAL, total, mask=owned)
    elif probs_ptr is None and stats_ptr is None:
        peak, total, sums = stream(start, end, queries, keys, values, column, slope, mask, options, unit, SHAPE)
        sums *= normaliser(peak, total, unit, sinks_ptr, head * sinks_stride)[:, None]
    else:
        peak, total, guessed = tl.zeros([SHAPE.rows], tl.float32), tl.zeros([SHAPE.rows], tl.float32), False
        if splits is not None:
            peak, factor = tl.load(stats_ptr + 2 * row, mask=exists), tl.load(stats_ptr + 2 * row + 1, mask=exists)
        else:
            if GUESS:
                total, guessed = guess_total(start, end, queries, keys, slope, mask, options, unit, SHAPE)
            if not guessed:
                peak, total, _ = stream(start, end, queries, keys, None, 0, slope, mask, options, unit, SHAPE)
            factor = normaliser(peak, total, unit, sinks_ptr, head * sinks_stride)
        if probs_ptr is None:
            tl.store(stats_ptr + 2 * row, peak, mask=exists)
            tl.store(stats_ptr + 2 * row + 1, factor, mask=exists)
        else:
            low, high = _share_of(k_len * 0, k_len, split, splits, SHAPE.keys)
            start, end = tl.minimum(tl.maximum(start, low), high), tl.minimum(tl.maximum(end, low), high)
            target = (probs_ptr, row * k_len, owned)
            sums = write_probs(
                start, end, queries, keys, values, column, slope, mask, options, unit, peak, guessed, factor, target,
                SHAPE,
            )  # fmt: skip
            if window is not None or PADDING:
                write_zeros(low, start, k_len, target, SHAPE)
            if SHAPE.causal or PADDING:
                write_zeros(end, high, k_len, target, SHAPE)

    if out_ptr is not None:
        out_ptr += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
        store_vectors(out_ptr, sums, exists, column, out_strides[3], SHAPE.v_dim, SHAPE.v_block)


@triton.jit(do_not_specialize=["q_len", "heads", "splits"])
def attention_merge_kernel(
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
