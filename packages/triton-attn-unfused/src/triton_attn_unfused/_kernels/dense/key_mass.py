"""`mass[batch, head, key] = sum over queries of probs[batch, head, query, key]`, from each row's stats.

A program takes a tile of one head's keys and visits the queries in order, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from ..._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from ..logits import logits_of, queries_that_see
from ..online_softmax import load_stats, weight_of
from ..vectors import Vectors, dot_vectors, head_pointer, vector_pointers, vectors_at
from .query_tile import rows_of_one_head


@triton.jit
def key_mass_kernel(problem, weights, stats_ptr, mass_ptr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    ROWS: tl.constexpr = CONFIG.rows
    KEYS: tl.constexpr = CONFIG.keys
    # Programs that read the same keys are neighbours, so that L2 serves all but the first.
    q_len, k_len, kv_heads = problem.q_len, aligned(problem.k_len, CONFIG.align), problem.kv_heads
    key_tiles, tile = tl.cdiv(problem.k_len, KEYS), tl.program_id(0) // CONFIG.group
    batch, kv_head = (tile // key_tiles // kv_heads).to(tl.int64), (tile // key_tiles % kv_heads).to(tl.int64)
    head, first = kv_head * CONFIG.group + tl.program_id(0) % CONFIG.group, tile % key_tiles * KEYS
    key = first + tl.arange(0, KEYS)
    key_ptr = vector_pointers(problem.k, batch, key.to(tl.int64), kv_head)
    keys = vectors_at(key_ptr, key < k_len, problem.k.dim_stride, CONFIG.dim, CONFIG.dim_block)
    q_ptr, head_index = head_pointer(problem.q, batch, head), batch * kv_heads * CONFIG.group + head
    stats_ptr += 2 * head_index * q_len

    mass = tl.zeros([ROWS, KEYS], tl.float32)
    start, end = queries_that_see(first, q_len, problem.offset, problem.window, CONFIG.causal, KEYS)
    for first_query in runtime_range(start, end, ROWS, num_stages=CONFIG.stages):
        query = (first_query + tl.arange(0, ROWS)).to(tl.int64)
        exists = query < q_len
        row_max, normalizer = load_stats(stats_ptr, query, exists)
        rows = rows_of_one_head(problem, batch, head, first_query, CONFIG)
        queries = Vectors(q_ptr + query * problem.q.seq_stride, exists, problem.q.dim_stride, None)
        products = dot_vectors(queries, keys, CONFIG.dim, CONFIG.dim_block, CONFIG.precision)
        logits = logits_of(products, first, tl.arange(0, KEYS), rows, problem, CONFIG)
        probs = weight_of(logits, row_max[:, None], problem.unit) * normalizer[:, None]
        if weights is not None:
            weight_ptr = weights.ptr + batch * weights.row_stride + query * weights.column_stride
            weight = tl.load(weight_ptr, mask=exists, other=0).to(tl.float32)[:, None]
            probs = tl.where(weight == 0, 0.0, probs * weight)
        mass += probs
    tl.store(mass_ptr + head_index * k_len + key, tl.sum(mass, 0), mask=key < k_len)
