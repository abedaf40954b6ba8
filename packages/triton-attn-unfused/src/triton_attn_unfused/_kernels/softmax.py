"""`out = exp(logits - peak) / total` along the keys, where the logits are the masked scores."""

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import aligned, rounded_to, runtime_range, wait_for_earlier_kernels
from .._runtime.launch import Launch, ceil_div
from .blocks import finite_or_zero, mask_logits, matrix_rows, reciprocal_or_one, tile_rows
from .tiles import Tile, matrix_arguments, matrix_strides

# A row that fits one of these is read once. Few sizes, so that a growing context compiles few kernels.
ONE_PASS_TILES = (Tile(8, 512, 4, 1), Tile(1, 2048, 4, 1), Tile(1, 8192, 16, 1))
LONG_ROW_TILE = Tile(1, 4096, 8, 1)


@triton.jit
def _load_logits(
    scores_row_ptr, scores_key_stride, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride,
    CAUSAL: tl.constexpr,
):  # fmt: skip
    pointers = scores_row_ptr[:, None] + key.to(tl.int64)[None, :] * scores_key_stride
    scores = tl.load(pointers, mask=row_exists[:, None] & (key < k_len)[None, :], other=0.0).to(tl.float32)
    return mask_logits(scores, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride, CAUSAL)


@triton.jit
def _store_probs(out_row_ptr, out_key_stride, probs, row_exists, key, k_len):
    pointers = out_row_ptr[:, None] + key.to(tl.int64)[None, :] * out_key_stride
    tl.store(pointers, rounded_to(probs, pointers.dtype.element_ty), mask=row_exists[:, None] & (key < k_len)[None, :])


@triton.jit(do_not_specialize=["heads", "q_len", "k_len", *matrix_strides("scores", "mask", "out")])
def softmax_kernel(
    scores_ptr, mask_ptr, out_ptr, heads, q_len, k_len,
    scores_batch_stride, scores_head_stride, scores_query_stride, scores_key_stride,
    mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    out_batch_stride, out_head_stride, out_query_stride, out_key_stride,
    CAUSAL: tl.constexpr, ONE_PASS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ALIGN: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    k_len = aligned(k_len, ALIGN)
    batch, _, head, query = tile_rows(tl.program_id(0), q_len, heads, 1, ROWS)
    row_exists, position = query < q_len, query.to(tl.int32) + (k_len - q_len)
    scores_ptr += matrix_rows(batch, head, query, scores_batch_stride, scores_head_stride, scores_query_stride, ALIGN)
    out_ptr += matrix_rows(batch, head, query, out_batch_stride, out_head_stride, out_query_stride, ALIGN)
    mask_rows = matrix_rows(batch, head, query, mask_batch_stride, mask_head_stride, mask_query_stride, ALIGN)

    if ONE_PASS:
        key = tl.arange(0, KEYS)
        logits = _load_logits(
            scores_ptr, scores_key_stride, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride,
            CAUSAL,
        )  # fmt: skip
        weights = tl.exp(logits - finite_or_zero(tl.max(logits, 1))[:, None])
        probs = weights * reciprocal_or_one(tl.sum(weights, 1))[:, None]
        _store_probs(out_ptr, out_key_stride, probs, row_exists, key, k_len)
    else:
        peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        for first in runtime_range(0, k_len, KEYS):
            logits = _load_logits(
                scores_ptr, scores_key_stride, row_exists, position, first + tl.arange(0, KEYS), k_len,
                mask_ptr, mask_rows, mask_key_stride, CAUSAL,
            )  # fmt: skip
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            shift = finite_or_zero(new_peak)
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
            peak = new_peak
        for first in runtime_range(0, k_len, KEYS):
            key = first + tl.arange(0, KEYS)
            logits = _load_logits(
                scores_ptr, scores_key_stride, row_exists, position, key, k_len, mask_ptr, mask_rows, mask_key_stride,
                CAUSAL,
            )  # fmt: skip
            probs = tl.exp(logits - finite_or_zero(peak)[:, None]) * reciprocal_or_one(total)[:, None]
            _store_probs(out_ptr, out_key_stride, probs, row_exists, key, k_len)


def plan_softmax(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, dtype: torch.dtype | None, out: torch.Tensor
) -> Launch:
    batch, heads, q_len, k_len = scores.shape
    tile = next((tile for tile in ONE_PASS_TILES if k_len <= tile.keys), LONG_ROW_TILE)
    return Launch(
        softmax_kernel,
        batch * heads * ceil_div(q_len, tile.rows) if k_len else 0,
        heads=heads,
        q_len=q_len,
        k_len=k_len,
        CAUSAL=causal,
        ONE_PASS=k_len <= tile.keys,
        **matrix_arguments(scores.shape, scores=scores, mask=mask, out=out),
        **tile.arguments(),
    )
