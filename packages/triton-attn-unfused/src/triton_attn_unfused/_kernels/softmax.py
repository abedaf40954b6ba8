"""`out = exp(logits - peak) / total` along the keys, where the logits are the masked scores, and its gradient."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div
from .blocks import finite_or_zero, reciprocal_or_one, rows_from, tile_start
from .logits import bounded, masked
from .matrices import matrix_rows
from .tiles import Tile, matrix_arguments, matrix_strides

# A row that fits one of these is read once. Few sizes, so that a growing context compiles few kernels.
ONE_PASS_TILES = (Tile(8, 512, 4, 1), Tile(1, 2048, 4, 1), Tile(1, 8192, 16, 1))
LONG_ROW_TILE = Tile(1, 4096, 8, 1)


@triton.jit
def _load(row_ptr, key_stride, row_exists, first, k_len, KEYS: tl.constexpr):
    key = first + tl.arange(0, KEYS)[None, :]
    pointers = row_ptr[:, None] + key.to(tl.int64) * key_stride
    return tl.load(pointers, mask=row_exists[:, None] & (key < k_len), other=0.0).to(tl.float32)


@triton.jit
def _store(row_ptr, tile, row_exists, first, k_len):
    key = first + tl.arange(0, tile.shape[1])[None, :]
    tile = rounded_to(tile, row_ptr.dtype.element_ty)
    tl.store(row_ptr[:, None] + key, tile, mask=row_exists[:, None] & (key < k_len))


@triton.jit
def _load_logits(rows, first, k_len, CAUSAL: tl.constexpr, KEYS: tl.constexpr):
    scores_ptr, scores_key_stride, mask_ptr, mask_key_stride, exists, position = rows
    logits = _load(scores_ptr, scores_key_stride, exists, first, k_len, KEYS)
    if mask_ptr is not None:
        logits = masked(logits, first, mask_ptr, exists, k_len, mask_key_stride, 2)
    return bounded(logits, first, position, k_len, None, CAUSAL, 2)


@triton.jit(do_not_specialize=["heads", "q_len", "k_len", *matrix_strides("scores", "mask")])
def softmax_kernel(
    scores_ptr, mask_ptr, out_ptr, heads, q_len, k_len,
    scores_batch_stride, scores_head_stride, scores_query_stride, scores_key_stride,
    mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    CAUSAL: tl.constexpr, ONE_PASS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ALIGN: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    k_len = aligned(k_len, ALIGN)
    batch, first_head, first_row = tile_start(tl.program_id(0), q_len, heads, 1, ROWS)
    head, query = rows_from(first_row, first_head, 1, ROWS)
    scores_ptr += matrix_rows(batch, head, query, scores_batch_stride, scores_head_stride, scores_query_stride, ALIGN)
    if mask_ptr is not None:
        mask_ptr += matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, ALIGN)
    out_ptr += ((batch * heads + head) * q_len + query) * k_len
    exists, position = query < q_len, query.to(tl.int32) + (k_len - q_len)
    rows = (scores_ptr, scores_key_stride, mask_ptr, mask_key_stride, exists, position)

    if ONE_PASS:
        logits = _load_logits(rows, 0, k_len, CAUSAL, KEYS)
        weights = tl.exp(logits - finite_or_zero(tl.max(logits, 1))[:, None])
        _store(out_ptr, weights * reciprocal_or_one(tl.sum(weights, 1))[:, None], exists, 0, k_len)
    else:
        peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        for first in runtime_range(0, k_len, KEYS):
            logits = _load_logits(rows, first, k_len, CAUSAL, KEYS)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            shift = finite_or_zero(new_peak)
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
            peak = new_peak
        for first in runtime_range(0, k_len, KEYS):
            weights = tl.exp(_load_logits(rows, first, k_len, CAUSAL, KEYS) - finite_or_zero(peak)[:, None])
            _store(out_ptr, weights * reciprocal_or_one(total)[:, None], exists, first, k_len)


@triton.jit
def _load_probs_and_grad(rows, first, k_len, KEYS: tl.constexpr):
    probs_ptr, probs_key_stride, grad_ptr, grad_key_stride, exists = rows
    probs = _load(probs_ptr, probs_key_stride, exists, first, k_len, KEYS)
    return probs, tl.where(probs == 0, 0.0, _load(grad_ptr, grad_key_stride, exists, first, k_len, KEYS))


@triton.jit(do_not_specialize=["heads", "q_len", "k_len", *matrix_strides("probs", "grad")])
def softmax_gradient_kernel(
    probs_ptr, grad_ptr, out_ptr, heads, q_len, k_len,
    probs_batch_stride, probs_head_stride, probs_query_stride, probs_key_stride,
    grad_batch_stride, grad_head_stride, grad_query_stride, grad_key_stride,
    ONE_PASS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ALIGN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    k_len = aligned(k_len, ALIGN)
    batch, first_head, first_row = tile_start(tl.program_id(0), q_len, heads, 1, ROWS)
    head, query = rows_from(first_row, first_head, 1, ROWS)
    probs_ptr += matrix_rows(batch, head, query, probs_batch_stride, probs_head_stride, probs_query_stride, ALIGN)
    grad_ptr += matrix_rows(batch, head, query, grad_batch_stride, grad_head_stride, grad_query_stride, ALIGN)
    out_ptr += ((batch * heads + head) * q_len + query) * k_len
    exists = query < q_len
    rows = (probs_ptr, probs_key_stride, grad_ptr, grad_key_stride, exists)

    if ONE_PASS:
        probs, grad = _load_probs_and_grad(rows, 0, k_len, KEYS)
        _store(out_ptr, probs * (grad - tl.sum(probs * grad, 1)[:, None]), exists, 0, k_len)
    else:
        mean = tl.zeros([ROWS], tl.float32)
        for first in runtime_range(0, k_len, KEYS):
            probs, grad = _load_probs_and_grad(rows, first, k_len, KEYS)
            mean += tl.sum(probs * grad, 1)
        for first in runtime_range(0, k_len, KEYS):
            probs, grad = _load_probs_and_grad(rows, first, k_len, KEYS)
            _store(out_ptr, probs * (grad - mean[:, None]), exists, first, k_len)


def _launch_over_rows(kernel: Any, shape: torch.Size, **arguments: Any) -> Launch:
    batch, heads, q_len, k_len = shape
    tile = next((tile for tile in ONE_PASS_TILES if k_len <= tile.keys), LONG_ROW_TILE)
    programs = batch * heads * ceil_div(q_len, tile.rows) if k_len else 0
    arguments |= tile.arguments()
    return Launch(kernel, programs, heads=heads, q_len=q_len, k_len=k_len, ONE_PASS=k_len <= tile.keys, **arguments)


def plan_softmax(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, dtype: torch.dtype | None, out: torch.Tensor
) -> Launch:
    strides = matrix_arguments(out.shape, scores=scores, mask=mask)
    return _launch_over_rows(softmax_kernel, out.shape, CAUSAL=causal, **strides)


def plan_softmax_gradient(probs: torch.Tensor, grad: torch.Tensor, dtype: torch.dtype, out: torch.Tensor) -> Launch:
    return _launch_over_rows(softmax_gradient_kernel, out.shape, **matrix_arguments(out.shape, probs=probs, grad=grad))
