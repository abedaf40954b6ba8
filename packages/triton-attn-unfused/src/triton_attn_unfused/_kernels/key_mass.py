"""`mass[batch, head, key] = sum over queries of probs[batch, head, query, key]`, from each row's stats.

A program takes a tile of one head's keys and visits the queries in order, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from .._runtime.device_functions import aligned, runtime_range, wait_for_earlier_kernels
from .blocks import dot_vectors, load_vectors
from .logits import logits_of, queries_that_see, weight_of
from .matrices import matrix_rows
from .tiles import matrix_strides


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads", "offset", "window", *matrix_strides("mask")])
def key_mass_kernel(
    q_ptr, k_ptr, mask_ptr, alibi_ptr, stats_ptr, mass_ptr, scale, unit, softcap, window, offset, q_len, k_len,
    kv_heads, q_strides, k_strides, mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    alibi_stride, SHAPE: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    ROWS: tl.constexpr = SHAPE.rows
    KEYS: tl.constexpr = SHAPE.keys
    # Programs that read the same keys are neighbours, so that L2 serves all but the first.
    k_len, key_tiles, tile = aligned(k_len, SHAPE.align), tl.cdiv(k_len, KEYS), tl.program_id(0) // GROUP
    batch, kv_head = (tile // key_tiles // kv_heads).to(tl.int64), (tile // key_tiles % kv_heads).to(tl.int64)
    head, first = kv_head * GROUP + tl.program_id(0) % GROUP, tile % key_tiles * KEYS
    key = first + tl.arange(0, KEYS)
    key_ptr = k_ptr + batch * k_strides[0] + key.to(tl.int64) * k_strides[1] + kv_head * k_strides[2]
    held = load_vectors(key_ptr, key < k_len, 0, k_strides[3], SHAPE.dim, SHAPE.dim_block)
    keys = (key_ptr, key < k_len, k_strides[3], held)
    q_ptr += batch * q_strides[0] + head * q_strides[2]
    stats_ptr += 2 * (batch * kv_heads * GROUP + head) * q_len
    slope = None
    if alibi_ptr is not None:
        slope = tl.load(alibi_ptr + head * alibi_stride + tl.zeros([1], tl.int32)).to(tl.float32)

    mass = tl.zeros([ROWS, KEYS], tl.float32)
    start, end = queries_that_see(first, q_len, offset, window, SHAPE.causal, KEYS)
    for first_query in runtime_range(start, end, ROWS, num_stages=SHAPE.stages):
        query = (first_query + tl.arange(0, ROWS)).to(tl.int64)
        exists = query < q_len
        peak = tl.load(stats_ptr + 2 * query, mask=exists, other=float("inf"))
        factor = tl.load(stats_ptr + 2 * query + 1, mask=exists, other=0)
        mask = None
        if mask_ptr is not None:
            rows = matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, SHAPE.align)
            mask = (mask_ptr + rows, exists, mask_key_stride)
        lowest = first_query + offset
        options = (k_len, lowest + tl.arange(0, ROWS), lowest, lowest + ROWS - 1, scale, softcap, window)
        queries = (q_ptr + query * q_strides[1], exists, q_strides[3], None)
        products = dot_vectors(queries, keys, SHAPE.dim, SHAPE.dim_block, SHAPE.precision)
        # A key past the end is never stored, so it needs no bound.
        logits = logits_of(products, first, slope, mask, options, SHAPE.causal, True, 2)
        mass += weight_of(logits, peak[:, None], unit) * factor[:, None]
    tl.store(mass_ptr + (batch * kv_heads * GROUP + head) * k_len + key, tl.sum(mass, 0), mask=key < k_len)
