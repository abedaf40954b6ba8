"""The gradients of sparse attention. A program takes one query and some of the heads that share a key head.

For each tile of slots it computes the probabilities again, and adds to float32 gradients a chunk of columns at a time.
So no vector has to stay on the chip, however wide it is. Queries share slots, which is why the sums are atomic.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import LOG2_E, rounded_to, runtime_range, wait_for_earlier_kernels
from ..cache_rows import is_real_slot, load_columns, scale_of
from ..online_softmax import load_sinks
from ..vectors import Vectors, chunk_of, dot, query_pointers, row_products
from .attention import own_rows
from .slots import end_of_real_slots, load_count, load_slot_tile, slots_of


class BackwardConfig(NamedTuple):
    group: int  # heads for each key head
    rows: int
    keys: int
    dim: int
    v_dim: int
    chunk: int
    e4m3_format: int  # from `fp8_format`
    precision: str


class CacheGradients(NamedTuple):
    """A source's, as contiguous `[slots, kv_heads, width]`. One that is not wanted is None."""

    k_ptr: Any
    v_ptr: Any
    V_IN_K: bool  # the values are the start of the keys, and `k_ptr` takes both gradients


@triton.jit
def _products(per_head, cache, kv_head, slot, CONFIG: tl.constexpr):
    """Of each selected row with each head's vector, as `[keys, rows]`."""
    total, head_ptr = tl.zeros([CONFIG.keys, CONFIG.rows], tl.float32), cache.ptr + kv_head * cache.head_stride
    for first in range(0, cache.DIM, CONFIG.chunk):
        right = chunk_of(per_head, first, cache.DIM, CONFIG.chunk)
        left = load_columns(cache, head_ptr, slot, first, right.dtype, CONFIG.chunk, CONFIG.e4m3_format)
        total = dot(left, right.T, total, CONFIG.precision)
    return total * scale_of(cache, kv_head)


@triton.jit
def _add(grad_ptr, row, exists, first, chunk, WIDTH: tl.constexpr):
    column = first + tl.arange(0, chunk.shape[1])[None, :]
    inside = exists[:, None] & (column < WIDTH)
    tl.atomic_add(grad_ptr + row[:, None] * WIDTH + column, chunk, mask=inside, sem="relaxed")


@triton.jit
def _add_source(problem, source, cache_grads, rows, out_grad, lse, delta, q_grad_ptr, CONFIG: tl.constexpr):
    KEYS: tl.constexpr = CONFIG.keys
    CHUNK: tl.constexpr = CONFIG.chunk
    DTYPE: tl.constexpr = problem.q.ptr.dtype.element_ty
    queries = Vectors(query_pointers(problem.q, rows), rows.exists, problem.q.dim_stride, None)
    out_grads = Vectors(query_pointers(out_grad, rows), rows.exists, out_grad.dim_stride, None)
    slots_ptr, stride = slots_of(source.slots, rows.query, rows.kv_head), source.slots.column_stride
    stop, k_ptr = source.slots.k, source.k_cache.ptr + rows.kv_head * source.k_cache.head_stride
    num_slots, k_scale = source.k_cache.pages.num_slots, scale_of(source.k_cache, rows.kv_head)
    if source.slots.counts is not None:
        stop = load_count(source.slots, rows.query)
    for first_slot in runtime_range(0, end_of_real_slots(slots_ptr, stride, stop * 0, stop, num_slots), KEYS):
        slot = load_slot_tile(slots_ptr, stride, first_slot, stop, KEYS)
        real, cache_row = (is_real_slot(slot, num_slots), slot.to(tl.int64) * problem.kv_heads + rows.kv_head)
        logits = _products(queries, source.k_cache, rows.kv_head, slot, CONFIG) * problem.scale
        # A huge logit can round differently here, and so exceed the log-sum-exp of the forward pass.
        probs = tl.where(real[:, None], tl.exp2(tl.minimum(logits - lse[None, :], 0) * LOG2_E), 0.0)
        probs_grad = _products(out_grads, source.v_cache, rows.kv_head, slot, CONFIG)
        grad = tl.where(probs == 0, 0.0, probs * (probs_grad - delta[None, :]))
        probs, grad = rounded_to(probs, DTYPE), rounded_to(grad, DTYPE)

        # These products are transposed, which leaves in shared memory the operand that their loops keep.
        zeros = tl.zeros([CHUNK, KEYS], tl.float32)
        if cache_grads.v_ptr is not None:
            for first in range(0, CONFIG.v_dim, CHUNK):
                chunk = dot(chunk_of(out_grads, first, CONFIG.v_dim, CHUNK).T, probs.T, zeros, CONFIG.precision)
                _add(cache_grads.v_ptr, cache_row, real, first, chunk.T, CONFIG.v_dim)
        if cache_grads.k_ptr is not None:
            for first in range(0, CONFIG.dim, CHUNK):
                chunk = (
                    dot(chunk_of(queries, first, CONFIG.dim, CHUNK).T, grad.T, zeros, CONFIG.precision) * problem.scale
                )
                if cache_grads.V_IN_K:
                    chunk = dot(_value_part(out_grads, first, CONFIG).T, probs.T, chunk, CONFIG.precision)
                _add(cache_grads.k_ptr, cache_row, real, first, chunk.T, CONFIG.dim)
        for first in range(0, CONFIG.dim, CHUNK):
            keys = load_columns(source.k_cache, k_ptr, slot, first, DTYPE, CHUNK, CONFIG.e4m3_format)
            chunk = dot(grad.T, keys, tl.zeros([CONFIG.rows, CHUNK], tl.float32), CONFIG.precision)
            _add(q_grad_ptr, rows.row, rows.exists, first, chunk * (problem.scale * k_scale), CONFIG.dim)


@triton.jit
def _value_part(out_grads, first, CONFIG: tl.constexpr):
    """A chunk of the output's gradient, or zeros past its end."""
    exists = tl.where(first < CONFIG.v_dim, out_grads.exists, False)
    return chunk_of(Vectors(out_grads.ptr, exists, out_grads.stride, None), first, CONFIG.v_dim, CONFIG.chunk)


@triton.jit
def sparse_gradients_kernel(
    problem, out, out_grad, lse, lse_grad, q_grad_ptr, cache_grads, sink_terms_ptr, CONFIG: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    rows = own_rows(problem, CONFIG)
    row_lse = tl.load(lse.ptr + rows.query * lse.row_stride + rows.head * lse.column_stride, mask=rows.exists, other=0)
    lse_grad_ptr = lse_grad.ptr + rows.query * lse_grad.row_stride + rows.head * lse_grad.column_stride
    out_grads = Vectors(query_pointers(out_grad, rows), rows.exists, out_grad.dim_stride, None)
    delta = row_products(
        out_grads, Vectors(query_pointers(out, rows), rows.exists, out.dim_stride, None), CONFIG.v_dim, CONFIG.chunk
    )
    delta -= tl.load(lse_grad_ptr, mask=rows.exists, other=0)
    row_lse = tl.where(row_lse == float("-inf"), float("inf"), row_lse)  # with nothing to attend, no weight counts
    if problem.sinks is not None:
        sink_probs = tl.exp(load_sinks(problem.sinks, rows.head, rows.exists) - row_lse)
        tl.store(sink_terms_ptr + rows.row, tl.where(sink_probs == 0, 0.0, -sink_probs * delta), mask=rows.exists)
    for i in tl.static_range(problem.sources.COUNT):
        _add_source(problem, problem.sources[i], cache_grads[i], rows, out_grad, row_lse, delta, q_grad_ptr, CONFIG)
