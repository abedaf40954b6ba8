"""`out[t, p] = scale[p] * sum over h of weights[t, h] * relu(q[t, h] . key[p])`, with the keys read from their pages.

A program keeps a window of neighbouring queries on the chip, and streams its share of their keys past them. Shares
are cut from the real lengths, so the grid does not grow with the table's width.
"""

import torch
import triton
import triton.language as tl

from .._runtime.device_fp8 import dot_operand, fp8_format, multiplies_fp8
from .._runtime.device_functions import aligned, is_real, runtime_range, wait_for_earlier_kernels
from .._runtime.device_tables import TABLE_SIZES, find_row, table_arguments
from .._runtime.launch import MIN_DOT, Launch, ceil_div, multiprocessors, power_of_two_above, strides_of
from .pages import layout_arguments, locate

# Several times what the GPU holds, so that requests of unequal length even out. Wide windows get half as many.
PROGRAMS_PER_MULTIPROCESSOR = 16
MIN_SHARE = tl.constexpr(256)  # keys that are worth loading the queries for
MAX_WINDOW = 4
MAX_WINDOW_BYTES = 32768
MAX_WINDOW_HEADS = 256
TOKENS = 64
# They are shared between the table's entries and the keys that they lead to. Wider keys leave room for fewer.
STAGES, WIDE_KEY_STAGES = 5, 2
FILL_TILE = tl.constexpr(1024)


@triton.jit
def _share(count, split, splits, LEAST: tl.constexpr, STEP: tl.constexpr):
    """The bounds of one of `splits` runs that cover `count` places."""
    size = tl.maximum(tl.cdiv(tl.cdiv(count, splits), STEP) * STEP, LEAST)
    return split * size, tl.minimum((split + 1) * size, count)


@triton.jit
def _fill_from(lengths, exists, row_ptr, stride, max_len, split, splits):
    shortest = tl.min(tl.where(exists, lengths, max_len))
    start, stop = _share(max_len - shortest, split, splits, FILL_TILE, FILL_TILE)
    for first in runtime_range(shortest + start, shortest + stop, FILL_TILE):
        position = first + tl.arange(0, FILL_TILE)[None, :]
        unseen = exists[:, None] & (position >= lengths[:, None]) & (position < max_len)
        tl.store(row_ptr[:, None] + position.to(tl.int64) * stride, float("-inf"), mask=unseen)


@triton.jit
def _load_window(
    q_ptr, weights_ptr, q_scales_ptr, first_query, last_query, q_strides, weights_strides, q_scales_strides,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, QUERIES: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """The bytes and the weight of each head of each query, one head to a row."""
    index, column = tl.arange(0, QUERIES * HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
    query, head = first_query + index // HEAD_BLOCK, (index % HEAD_BLOCK).to(tl.int64)
    exists = (query < last_query) & (head < HEADS)
    q_ptr += (query * q_strides[0] + head * q_strides[1])[:, None] + column.to(tl.int64) * q_strides[2]
    q = tl.load(q_ptr, mask=exists[:, None] & (column < HEAD_DIM), other=0)
    weights = tl.load(weights_ptr + query * weights_strides[0] + head * weights_strides[1], mask=exists, other=0)
    if q_scales_ptr is not None:
        q_scales_ptr += query * q_scales_strides[0] + head * q_scales_strides[1]
        weights *= tl.load(q_scales_ptr, mask=exists, other=0)
    return q, weights


@triton.jit
def _find_pages(row_ptr, stride, row_width, first, PAGE_SIZE: tl.constexpr, TOKENS: tl.constexpr):
    """The page of each position in a tile, or -1 past the row, and its offset there."""
    if PAGE_SIZE % TOKENS == 0:  # one page, so that all the keys' addresses follow from one
        entry, offset = first // PAGE_SIZE, aligned(first % PAGE_SIZE, TOKENS) + tl.arange(0, TOKENS)
    else:
        entry, offset = (first + tl.arange(0, TOKENS)) // PAGE_SIZE, (first + tl.arange(0, TOKENS)) % PAGE_SIZE
    page = tl.load(row_ptr + tl.cast(entry, tl.int64) * stride, mask=entry < row_width, other=-1)
    return tl.broadcast_to(page, [TOKENS]), offset


@triton.jit(do_not_specialize=[*TABLE_SIZES, "num_pages", "max_len", "window", "splits", "out_row_stride"])
def index_scores_kernel(
    cache_ptr, table_ptr, q_ptr, weights_ptr, lengths_ptr, q_scales_ptr, cu_seqlens_ptr, rows_ptr, out_ptr, num_pages,
    max_len, window, splits, queries, num_requests, table_rows, table_width, table_row_stride, table_column_stride,
    cu_seqlens_stride, rows_stride, q_strides, weights_strides, lengths_stride, q_scales_strides, out_row_stride,
    out_column_stride, PAGE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, FORMAT: tl.constexpr, FILL: tl.constexpr, QUERIES: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    # Neighbouring programs take the same share of neighbouring windows, whose keys are then still in L2.
    windows = tl.cdiv(queries, window)
    first_query, split = (tl.program_id(0) % windows).to(tl.int64) * window, tl.program_id(0) // windows
    last_query = tl.minimum(first_query + window, queries)
    query = first_query + tl.arange(0, QUERIES)
    pending = query < last_query
    lengths = tl.minimum(tl.maximum(tl.load(lengths_ptr + query * lengths_stride, mask=pending, other=0), 0), max_len)
    lengths, out_ptr = lengths.to(tl.int32), out_ptr + query * out_row_stride
    rows, has_row = find_row(
        query, queries, cu_seqlens_ptr, cu_seqlens_stride, num_requests, rows_ptr, rows_stride, table_rows
    )
    rows = tl.where(has_row, rows, -1)
    if FILL:
        _fill_from(lengths, pending, out_ptr, out_column_stride, max_len, split, splits)

    # One pass for each row of the table that the window's queries use.
    row = tl.max(tl.where(pending, rows, -2))
    while row >= -1:
        seen = tl.where(pending & (rows == row), lengths, 0)
        start, stop = _share(tl.max(seen), split, splits, MIN_SHARE, TOKENS)
        if start < stop:
            q, weights = _load_window(
                q_ptr, weights_ptr, q_scales_ptr, first_query, last_query, q_strides, weights_strides, q_scales_strides,
                HEADS, HEAD_DIM, QUERIES, HEAD_BLOCK, DIM_BLOCK,
            )  # fmt: skip
            q, column = dot_operand(q, FORMAT), tl.arange(0, DIM_BLOCK)[None, :]
            row_ptr, row_width = table_ptr + row * table_row_stride, tl.where(row >= 0, table_width, 0)

            for first in runtime_range(start, stop, TOKENS, num_stages=STAGES):
                position = first + tl.arange(0, TOKENS)
                page, offset = _find_pages(row_ptr, table_column_stride, row_width, first, PAGE_SIZE, TOKENS)
                real = is_real(page, num_pages, -1)
                key_ptr, scale_ptr = locate(cache_ptr, page, offset, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)
                keys = tl.load(key_ptr[:, None] + column, mask=real[:, None] & (column < HEAD_DIM), other=0)
                scale = tl.load(scale_ptr, mask=real, other=0)

                products = tl.dot(dot_operand(keys, FORMAT), tl.trans(q))
                terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
                score = tl.sum(tl.reshape(terms, [TOKENS, QUERIES, HEAD_BLOCK]), 2) * scale[:, None]
                target_ptr = out_ptr[None, :] + position.to(tl.int64)[:, None] * out_column_stride
                score = tl.where(real[:, None], score, float("-inf"))
                tl.store(target_ptr, score, mask=position[:, None] < seen[None, :])
        row = tl.max(tl.where(pending & (rows < row), rows, -2))


def plan_scores(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    q_scales: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    max_len: int | None,
    fill: bool,
    out: torch.Tensor,
) -> Launch:
    (queries, heads, head_dim), max_len = q.shape, out.shape[1]
    layout, fp8 = layout_arguments(cache, head_dim), fp8_format(q.dtype, q.device)
    head_block, dim_block = max(power_of_two_above(heads), MIN_DOT), max(power_of_two_above(head_dim), 2 * MIN_DOT)
    requests = len(page_table) if cu_seqlens is None else len(cu_seqlens) - 1
    most_heads = min(MAX_WINDOW_BYTES // dim_block // (1 if multiplies_fp8(fp8) else 2), MAX_WINDOW_HEADS)
    window = max(min(ceil_div(queries, max(requests, 1)), MAX_WINDOW, most_heads // head_block), 1)
    windows = ceil_div(queries, window)
    splits = max(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(q.device) // max(windows * min(window, 2), 1), 1)
    splits = min(splits, ceil_div(max_len, MIN_SHARE.value))
    return Launch(
        index_scores_kernel,
        windows * splits,
        view_as={"q_ptr": tl.uint8},
        max_len=max_len,
        window=window,
        splits=splits,
        q_strides=q.stride(),
        weights_strides=weights.stride(),
        lengths_stride=lengths.stride(0),
        q_scales_strides=strides_of(q_scales, 2),
        out_row_stride=out.stride(0),
        out_column_stride=out.stride(1),
        HEADS=heads,
        FORMAT=fp8,
        FILL=fill,
        QUERIES=power_of_two_above(window),
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
        TOKENS=TOKENS,
        STAGES=STAGES if dim_block <= 128 else WIDE_KEY_STAGES,
        **table_arguments(queries, page_table, cu_seqlens, rows),
        **layout,
    )
