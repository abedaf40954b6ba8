"""`out[batch, query, head] = sum over keys of probs[batch, head, query, key] * v[batch, key, head // group]`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from ..._runtime.plan import Launch
from ..._runtime.sizes import ceil_div
from ..._stages import weighted_sum_op
from ..matrices import row_alignment, score_matrix
from ..precision import dot_precision
from ..vectors import (
    dot,
    group_size,
    has_nan,
    head_pointer,
    heads_group,
    load_vectors,
    rows_from,
    store_vectors,
    tile_start,
    vector_pointers,
)
from .tiles import weighted_sum_tile


class Config(NamedTuple):
    group: int
    v_dim: int
    v_block: int
    rows: int
    keys: int
    transposed: bool  # the strides are those of `probs.mT`, whose rows are the contiguous ones
    align: int
    precision: str


@triton.jit
def _dot_in_parts(probs, values, total):
    """float32 weights times 16-bit values on tensor cores, as a sum of weights in the values' dtype."""
    PARTS: tl.constexpr = 3 if values.dtype == tl.bfloat16 else 2
    # A power of two for each row brings its largest weight to the top of float16's range.
    exponent = tl.max(probs.to(tl.int32, bitcast=True) & 0x7F800000, 1) >> 23
    exponent = tl.minimum(tl.maximum(exponent - 14, 1), 253)[:, None]
    probs *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    product = tl.zeros(total.shape, tl.float32)
    for _ in tl.static_range(PARTS):
        part = rounded_to(probs, values.dtype)
        product = dot(part, values, product, "tf32")
        probs -= part.to(tl.float32)
    return total + product * (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _sum(probs_ptr, key_step, row_exists, v, v_ptr, first_column, k_len, ROUGHLY: tl.constexpr, CONFIG: tl.constexpr):
    acc = tl.zeros([CONFIG.rows, CONFIG.v_block], tl.float32)
    for first in runtime_range(0, k_len, CONFIG.keys, num_stages=1 if ROUGHLY else None):
        key = first + tl.arange(0, CONFIG.keys)
        pointers = probs_ptr[:, None] + key.to(tl.int64)[None, :] * key_step
        weights = tl.load(pointers, mask=row_exists[:, None] & (key < k_len)[None, :], other=0.0)
        value_ptr = v_ptr + key.to(tl.int64) * v.seq_stride
        values = load_vectors(value_ptr, key < k_len, first_column, v.dim_stride, CONFIG.v_dim, CONFIG.v_block)
        if ROUGHLY:  # bfloat16 has the range of float32
            acc = dot(weights, values.to(tl.float32).to(tl.bfloat16), acc, CONFIG.precision)
        elif weights.dtype == values.dtype:
            acc = dot(weights, values, acc, CONFIG.precision)
        elif weights.dtype == tl.float32:
            acc = _dot_in_parts(weights, values, acc)
        else:
            acc = dot(weights, values.to(tl.float32), acc, CONFIG.precision)
    return acc


@triton.jit(do_not_specialize=["q_len", "k_len", "kv_heads"])
def weighted_sum_kernel(probs, v, out, q_len, k_len, kv_heads, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    ALIGN: tl.constexpr = CONFIG.align
    V_TILES: tl.constexpr = (CONFIG.v_dim + CONFIG.v_block - 1) // CONFIG.v_block
    if CONFIG.transposed:
        q_len, query_step, key_step = aligned(q_len, ALIGN), probs.key_stride, aligned(probs.query_stride, ALIGN)
    else:
        k_len, query_step, key_step = aligned(k_len, ALIGN), aligned(probs.query_stride, ALIGN), probs.key_stride
    batch, kv_head, first_row = tile_start(tl.program_id(0) // V_TILES, q_len, kv_heads, CONFIG.group, CONFIG.rows)
    head, query = rows_from(first_row, kv_head, CONFIG.group, CONFIG.rows)
    first_column, row_exists = tl.program_id(0) % V_TILES * CONFIG.v_block, query < q_len
    probs_ptr = probs.ptr + (batch * aligned(probs.batch_stride, ALIGN) + head * aligned(probs.head_stride, ALIGN))
    probs_ptr += query * query_step
    v_ptr = head_pointer(v, batch, kv_head)

    acc = _sum(probs_ptr, key_step, row_exists, v, v_ptr, first_column, k_len, False, CONFIG)
    # The parts of an infinite weight, or their products with an infinite value, cancel to NaN. Whole weights do not.
    if probs.ptr.dtype.element_ty == tl.float32 and v.ptr.dtype.element_ty != tl.float32 and has_nan(acc):
        acc = tl.where(
            acc == acc, acc, _sum(probs_ptr, key_step, row_exists, v, v_ptr, first_column, k_len, True, CONFIG)
        )
    out_ptr = vector_pointers(out, batch, query, head)
    store_vectors(out_ptr, acc, row_exists, first_column, out.dim_stride, CONFIG.v_dim, CONFIG.v_block)


@weighted_sum_op.plan
def plan_weighted_sum(probs: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> Launch:
    (batch, heads, q_len, k_len), (_, _, kv_heads, v_dim) = probs.shape, v.shape
    group, transposed = group_size(heads, kv_heads), bool(probs.stride(3) != 1 and probs.stride(2) == 1)
    tile, v_block = weighted_sum_tile(probs, v, q_len * group)
    row_length = q_len if transposed else k_len
    matrix = score_matrix(probs, row_length, transposed)
    config = Config(
        group=group,
        v_dim=v_dim,
        v_block=v_block,
        rows=tile.rows,
        keys=tile.keys,
        transposed=transposed,
        align=row_alignment(row_length, [matrix]),
        precision=dot_precision(v),
    )
    return Launch(
        weighted_sum_kernel,
        batch * kv_heads * ceil_div(q_len * group, tile.rows) * ceil_div(v_dim, v_block),
        probs=matrix,
        v=heads_group(v),
        out=heads_group(out),
        q_len=q_len,
        k_len=k_len,
        kv_heads=kv_heads,
        CONFIG=config,
        **tile.compiler_options(),
    )
