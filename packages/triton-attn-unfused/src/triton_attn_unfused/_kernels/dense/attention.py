"""`softmax(logits) @ v` and its probabilities, for a tile of rows.

The output alone takes one pass over the keys. With probabilities, a first pass finds each row's stats (a maximum and a
normaliser), and a second writes them and weighs the values. With split-K, the merge gives the output and the stats,
and a last launch writes any probabilities.
"""

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, rounded_to, wait_for_earlier_kernels
from ..online_softmax import load_stats, normalizer_of, store_stats
from ..partials import ROW_MAX, ROW_SUM, merged
from ..vectors import store_vectors, vector_pointers
from .passes import online_softmax, softmax_stats, write_probs
from .query_tile import load_query_tile, logit_rows, own_split, store_output


@triton.jit
def attention_kernel(problem, out, stats_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, None, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    row_max, row_sum, acc = online_softmax(rows.start, rows.end, problem, tile, rows, CONFIG)
    normalizer = normalizer_of(row_max, row_sum, problem.unit, problem.sinks, tile.head)
    store_output(out, acc * normalizer[:, None], tile, CONFIG)
    store_stats(stats_ptr, tile.row, tile.is_owned, row_max, normalizer)


@triton.jit
def attention_probs_kernel(problem, out, probs_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, None, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    row_max, normalizer, max_is_zero = softmax_stats(problem, tile, rows, CONFIG)
    acc = write_probs(
        rows.k_len * 0, rows.k_len, probs_ptr, problem, tile, rows, row_max, normalizer, max_is_zero, CONFIG
    )
    if out is not None:
        store_output(out, acc, tile, CONFIG)


@triton.jit
def softmax_stats_kernel(problem, stats_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, None, CONFIG)
    row_max, normalizer, _ = softmax_stats(problem, tile, logit_rows(problem, tile, CONFIG), CONFIG)
    store_stats(stats_ptr, tile.row, tile.exists, row_max, normalizer)


@triton.jit(do_not_specialize=["splits"])
def attention_split_kernel(
    problem, partials_ptr, splits, WIDTH: tl.constexpr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, splits, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    split, start, end = own_split(rows.start, rows.end, splits, CONFIG)
    row_max, row_sum, acc = online_softmax(start, end, problem, tile, rows, CONFIG)
    partial_ptr = partials_ptr + (tile.row * splits + split) * WIDTH
    store_vectors(partial_ptr, acc, tile.exists, tile.first_column, 1, CONFIG.v_dim, CONFIG.v_block)
    tl.store(partial_ptr + CONFIG.v_dim + ROW_MAX, row_max, mask=tile.is_owned)
    tl.store(partial_ptr + CONFIG.v_dim + ROW_SUM, row_sum, mask=tile.is_owned)


@triton.jit(do_not_specialize=["splits", "q_len", "heads"])
def attention_merge_kernel(
    partials_ptr, splits, sinks, unit, q_len, heads, out, stats_ptr, WIDTH: tl.constexpr, V_DIM: tl.constexpr,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    row, first_column = tl.program_id(0) // TILE.per_row, tl.program_id(0) % TILE.per_row * TILE.columns
    batch, head, query = (row // q_len // heads).to(tl.int64), (row // q_len % heads).to(tl.int64), row % q_len
    row_ptr = partials_ptr + row.to(tl.int64) * splits * WIDTH
    row_max, row_sum, acc = merged(row_ptr, splits, WIDTH, first_column, unit * LOG2_E, V_DIM, TILE)
    normalizer = normalizer_of(row_max, row_sum, unit, sinks, head)
    if V_DIM:
        column = first_column + tl.arange(0, TILE.columns).to(tl.int64)
        out_ptr = vector_pointers(out, batch, query.to(tl.int64), head) + column * out.dim_stride
        tl.store(out_ptr, rounded_to(acc * normalizer, out.ptr.dtype.element_ty), mask=column < V_DIM)
    store_stats(stats_ptr, row, first_column == 0, row_max, normalizer)


@triton.jit(do_not_specialize=["splits"])
def probs_from_stats_kernel(problem, splits, stats_ptr, probs_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, splits, CONFIG)
    rows = logit_rows(problem, tile, CONFIG)
    row_max, normalizer = load_stats(stats_ptr, tile.row, tile.exists)
    _, low, high = own_split(rows.k_len * 0, rows.k_len, splits, CONFIG)
    write_probs(low, high, probs_ptr, problem, tile, rows, row_max, normalizer, False, CONFIG)
