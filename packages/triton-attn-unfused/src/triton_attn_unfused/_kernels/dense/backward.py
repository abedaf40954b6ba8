"""The gradients of q, k and v, from probabilities that are computed again from each row's stats.

A logit's gradient is `p * (out_grad . v - delta)`, where a row's `delta` is `out_grad . out`. The first kernel takes
a tile of rows across the keys, and the second a tile of keys across the rows. Neither needs atomics, so results
repeat bit for bit. Vectors wider than a block are divided among programs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, runtime_range, wait_for_earlier_kernels
from ..logits import logits_of, queries_that_see, softcap_slope
from ..matrices import key_tile
from ..online_softmax import load_sinks, load_stats
from ..vectors import (
    Vectors,
    at_least_one,
    chunk_of,
    dot,
    dot_vectors,
    has_nan,
    head_pointer,
    row_products,
    store_vectors,
    vector_pointers,
    vectors_at,
)
from .dropout import times_survivor_scale, with_zeros_for_dropped
from .passes import keys_that_are_not_padding
from .query_tile import load_query_tile, logit_rows, rows_of_one_head


class RowTerms(NamedTuple):
    """Four numbers for each row, which the first kernel stores for the second."""

    row_max: Any
    log_normalizer: Any
    delta: Any
    seeds: Any


TERMS = tl.constexpr(len(RowTerms._fields))


@triton.jit
def _store_terms(terms_ptr, row, exists, terms):
    seeds = (terms.seeds + tl.zeros(row.shape, tl.uint32)).to(tl.float32, bitcast=True)
    in_order = terms.row_max, terms.log_normalizer, terms.delta, seeds
    for i in tl.static_range(TERMS):
        tl.store(terms_ptr + row * TERMS + i, in_order[i], mask=exists)


@triton.jit
def _load_terms(terms_ptr, exists):
    """One tile, so that each thread reads only a part. A row past the end gets zeros, and adds nothing to any sum."""
    offsets = tl.arange(0, exists.shape[0])[:, None] * TERMS + tl.arange(0, TERMS)[None, :]
    even, odd = tl.load(terms_ptr + offsets, mask=exists[:, None], other=0).reshape(exists.shape[0], 2, 2).split()
    row_max, delta = even.split()
    log_normalizer, seeds = odd.split()
    return RowTerms(row_max, log_normalizer, delta, seeds.to(tl.uint32, bitcast=True))


@triton.jit
def _keys_and_values(
    problem, batch, k_ptr, v_ptr, first, SKIPS_PADDING: tl.constexpr, WHOLE: tl.constexpr, CONFIG: tl.constexpr
):
    key_ptr, exists = key_tile(k_ptr, problem.k.seq_stride, first, problem.k_len, CONFIG.keys, 2, WHOLE)
    value_ptr, _ = key_tile(v_ptr, problem.v.seq_stride, first, problem.k_len, CONFIG.keys, 2, WHOLE)
    if SKIPS_PADDING:
        exists = keys_that_are_not_padding(problem, batch, first, problem.k_len, CONFIG.keys, 2)
    return key_ptr, value_ptr, exists


@triton.jit
def _tile_gradients(products, probs_grad, first, rows, terms, problem, CONFIG: tl.constexpr):
    """The probabilities with zeros for those dropped, and the gradient of the scaled products."""
    column = tl.arange(0, CONFIG.keys)
    logits = logits_of(products, first, column, rows, problem, CONFIG)
    # A huge logit can round differently here, and so exceed the maximum of the forward pass.
    probs = tl.exp2(
        tl.minimum(logits - terms.row_max[:, None], 0) * (problem.unit * LOG2_E) + terms.log_normalizer[:, None]
    )
    probs_grad = times_survivor_scale(with_zeros_for_dropped(probs_grad, terms.seeds, first + column, problem), problem)
    grad = probs * (probs_grad - terms.delta[:, None])
    if problem.softcap is not None:
        grad *= softcap_slope(products, problem)
    return with_zeros_for_dropped(probs, terms.seeds, first + column, problem), tl.where(probs == 0, 0.0, grad)


@triton.jit
def _times_scale(grad, problem):
    return grad * (problem.unit if problem.scale is None else problem.scale)


@triton.jit
def _q_gradient(problem, tile, rows, out_grads, terms, first_column, SKIPS_PADDING: tl.constexpr, CONFIG: tl.constexpr):
    queries = Vectors(tile.q_ptr, tile.exists, problem.q.dim_stride, tile.q)
    acc = tl.zeros([CONFIG.rows, CONFIG.dim_block], tl.float32)
    STAGES: tl.constexpr = 1 if SKIPS_PADDING else CONFIG.stages
    for done in runtime_range(0, at_least_one(rows.end - rows.start), CONFIG.keys, num_stages=STAGES):
        first = rows.start + done
        key_ptr, value_ptr, exists = _keys_and_values(
            problem, tile.batch, tile.k_ptr, tile.v_ptr, first, SKIPS_PADDING, CONFIG.whole_tiles, CONFIG
        )
        keys = vectors_at(key_ptr, exists, problem.k.dim_stride, CONFIG.dim, CONFIG.dim_block)
        values = Vectors(value_ptr, exists, problem.v.dim_stride, None)
        products = dot_vectors(queries, keys, CONFIG.dim, CONFIG.dim_block, CONFIG.precision)
        probs_grad = dot_vectors(out_grads, values, CONFIG.v_dim, CONFIG.v_block, CONFIG.precision)
        _, grad = _tile_gradients(products, probs_grad, first, rows, terms, problem, CONFIG)
        acc = dot(grad, chunk_of(keys, first_column, CONFIG.dim, CONFIG.dim_block), acc, CONFIG.precision)
    return _times_scale(acc, problem)


@triton.jit
def q_gradient_kernel(
    problem, out, out_grad, stats_ptr, terms_ptr, q_grad, sink_terms_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    tile = load_query_tile(problem, None, CONFIG)
    rows, first_column = logit_rows(problem, tile, CONFIG), tile.first_column // CONFIG.v_block * CONFIG.dim_block
    out_grad_ptr = vector_pointers(out_grad, tile.batch, tile.query, tile.head)
    out_grads = vectors_at(out_grad_ptr, tile.exists, out_grad.dim_stride, CONFIG.v_dim, CONFIG.v_block)
    outs = Vectors(vector_pointers(out, tile.batch, tile.query, tile.head), tile.exists, out.dim_stride, None)
    row_max, normalizer = load_stats(stats_ptr, tile.row, tile.exists)
    terms = RowTerms(
        row_max, tl.log2(normalizer), row_products(out_grads, outs, CONFIG.v_dim, CONFIG.v_block), tile.seeds
    )
    _store_terms(terms_ptr, tile.row, tile.is_owned, terms)
    if problem.sinks is not None:
        sink_probs = tl.exp(load_sinks(problem.sinks, tile.head, tile.exists) - row_max * problem.unit) * normalizer
        tl.store(
            sink_terms_ptr + tile.row, tl.where(normalizer == 0, 0.0, -sink_probs * terms.delta), mask=tile.is_owned
        )

    grad = _q_gradient(problem, tile, rows, out_grads, terms, first_column, False, CONFIG)
    if CONFIG.has_padding_mask and has_nan(grad):  # as in `online_softmax`
        grad = _q_gradient(problem, tile, rows, out_grads, terms, first_column, True, CONFIG)
    q_grad_ptr = vector_pointers(q_grad, tile.batch, tile.query, tile.head)
    store_vectors(q_grad_ptr, grad, tile.exists, first_column, 1, CONFIG.dim, CONFIG.dim_block)


@triton.jit
def _tile_of_head(tensor, batch, head, first, length, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    start_ptr, exists = key_tile(head_pointer(tensor, batch, head), tensor.seq_stride, first, length, ROWS, 2, False)
    return vectors_at(start_ptr, exists, tensor.dim_stride, DIM, BLOCK)


@triton.jit
def _own_chunk(vectors, first, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Keys and values differ in width, so a program may have no columns of one. It then stores nothing of this."""
    return chunk_of(vectors, tl.where(first < DIM, first, 0), DIM, BLOCK)


@triton.jit
def _own_keys(problem, section, CONFIG: tl.constexpr):
    """The batch, key head and first key. Each `section` of key heads starts with the keys that most queries see."""
    index, key_tiles = tl.program_id(0) // CONFIG.v_tiles, tl.cdiv(problem.k_len, CONFIG.keys)
    earlier = index // key_tiles // section * section
    size = tl.minimum(section, tl.num_programs(0) // CONFIG.v_tiles // key_tiles - earlier)
    place = index - earlier * key_tiles
    entry = earlier + place % size
    return (
        (entry // problem.kv_heads).to(tl.int64),
        (entry % problem.kv_heads).to(tl.int64),
        place // size * CONFIG.keys,
    )


@triton.jit(do_not_specialize=["section"])
def kv_gradient_kernel(
    problem, section, out_grad, terms_ptr, k_grad, v_grad, CONFIG: tl.constexpr, OVERLAP: tl.constexpr
):
    """Its products have a row for each key, so that they feed the next ones without leaving their registers."""
    wait_for_earlier_kernels(OVERLAP)
    batch, kv_head, first = _own_keys(problem, section, CONFIG)
    part = tl.program_id(0) % CONFIG.v_tiles
    k_column, v_column = part * CONFIG.dim_block, part * CONFIG.v_block
    k_ptr, v_ptr = head_pointer(problem.k, batch, kv_head), head_pointer(problem.v, batch, kv_head)
    key_ptr, value_ptr, exists = _keys_and_values(
        problem, batch, k_ptr, v_ptr, first, CONFIG.has_padding_mask, False, CONFIG
    )
    keys = vectors_at(key_ptr, exists, problem.k.dim_stride, CONFIG.dim, CONFIG.dim_block)
    values = vectors_at(value_ptr, exists, problem.v.dim_stride, CONFIG.v_dim, CONFIG.v_block)
    start, end = queries_that_see(first, problem.q_len, problem.offset, problem.window, CONFIG.causal, CONFIG.keys)
    if CONFIG.has_padding_mask:
        end = tl.where(tl.max(exists.to(tl.int32)) > 0, end, 0)

    k_acc = tl.zeros([CONFIG.keys, CONFIG.dim_block], tl.float32)
    v_acc = tl.zeros([CONFIG.keys, CONFIG.v_block], tl.float32)
    steps = at_least_one(tl.cdiv(end - start, CONFIG.rows) * CONFIG.group)
    for step in runtime_range(0, steps, num_stages=CONFIG.stages):
        head, first_query = kv_head * CONFIG.group + step % CONFIG.group, start + step // CONFIG.group * CONFIG.rows
        queries = _tile_of_head(
            problem.q, batch, head, first_query, problem.q_len, CONFIG.rows, CONFIG.dim, CONFIG.dim_block
        )
        out_grads = _tile_of_head(
            out_grad, batch, head, first_query, problem.q_len, CONFIG.rows, CONFIG.v_dim, CONFIG.v_block
        )
        first_row = (batch * problem.kv_heads * CONFIG.group + head) * problem.q_len + first_query
        terms = _load_terms(terms_ptr + first_row * TERMS, queries.exists)
        products = dot_vectors(keys, queries, CONFIG.dim, CONFIG.dim_block, CONFIG.precision)
        probs_grad = dot_vectors(values, out_grads, CONFIG.v_dim, CONFIG.v_block, CONFIG.precision)
        rows = rows_of_one_head(problem, batch, head, first_query, CONFIG)
        probs, grad = _tile_gradients(products.T, probs_grad.T, first, rows, terms, problem, CONFIG)
        v_acc = dot(probs.T, _own_chunk(out_grads, v_column, CONFIG.v_dim, CONFIG.v_block), v_acc, CONFIG.precision)
        k_acc = dot(grad.T, _own_chunk(queries, k_column, CONFIG.dim, CONFIG.dim_block), k_acc, CONFIG.precision)

    key = (first + tl.arange(0, CONFIG.keys)).to(tl.int64)
    k_acc, v_acc, exists = _times_scale(k_acc, problem), times_survivor_scale(v_acc, problem), key < problem.k_len
    store_vectors(
        vector_pointers(k_grad, batch, key, kv_head), k_acc, exists, k_column, 1, CONFIG.dim, CONFIG.dim_block
    )
    store_vectors(
        vector_pointers(v_grad, batch, key, kv_head), v_acc, exists, v_column, 1, CONFIG.v_dim, CONFIG.v_block
    )
