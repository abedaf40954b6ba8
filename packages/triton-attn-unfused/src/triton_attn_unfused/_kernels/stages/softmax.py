"""`out = exp(logits - row_max) / row_sum` along the keys, and its gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._checks import MAX_SOFTCAP
from ..._runtime.device_functions import (
    Vector,
    aligned,
    load_entry,
    rounded_to,
    runtime_range,
    vector,
    wait_for_earlier_kernels,
)
from ..._runtime.plan import Launch, Unspecialized
from ..._runtime.sizes import ceil_div, minimum
from ..._stages import softmax_gradient_op, softmax_op
from ..logits import biased, bounded, masked
from ..matrices import ScoreMatrix, row_alignment, row_pointers, score_matrix
from ..online_softmax import finite_or_zero, normalizer_of
from ..vectors import rows_from, sum_of_products, tile_start
from .tiles import softmax_tile


class Output(NamedTuple):
    """A contiguous `[batch, heads, q_len, k_len]`."""

    ptr: Any
    heads: Unspecialized
    q_len: Unspecialized
    k_len: Unspecialized


class Problem(NamedTuple):
    mask: ScoreMatrix | None
    alibi: Vector | None
    sinks: Vector | None
    softcap: float | None
    window: Unspecialized


class Config(NamedTuple):
    rows: int
    keys: int
    one_pass: bool
    align: int


class Rows(NamedTuple):
    """A program's."""

    batch: Any
    head: Any
    query: Any
    exists: Any
    k_len: Any
    out_ptr: Any


@triton.jit
def _own_rows(out, CONFIG: tl.constexpr):
    k_len = aligned(out.k_len, CONFIG.align)
    batch, first_head, first_row = tile_start(tl.program_id(0), out.q_len, out.heads, 1, CONFIG.rows)
    head, query = rows_from(first_row, first_head, 1, CONFIG.rows)
    out_ptr = out.ptr + ((batch * out.heads + head) * out.q_len + query) * k_len
    return Rows(batch, head, query, query < out.q_len, k_len, out_ptr)


@triton.jit
def _load(row_ptr, key_stride, rows, first, KEYS: tl.constexpr):
    key = first + tl.arange(0, KEYS)[None, :]
    pointers = row_ptr[:, None] + key.to(tl.int64) * key_stride
    return tl.load(pointers, mask=rows.exists[:, None] & (key < rows.k_len), other=0.0).to(tl.float32)


@triton.jit
def _store(tile, rows, first):
    key = first + tl.arange(0, tile.shape[1])[None, :]
    tile = rounded_to(tile, rows.out_ptr.dtype.element_ty)
    tl.store(rows.out_ptr[:, None] + key, tile, mask=rows.exists[:, None] & (key < rows.k_len))


@triton.jit
def _load_logits(scores, problem, rows, position, first, CAUSAL: tl.constexpr, CONFIG: tl.constexpr):
    scores_ptr = row_pointers(scores, rows.batch, rows.head, rows.query, CONFIG.align)
    column, slope = tl.arange(0, CONFIG.keys), 0
    if problem.alibi is not None:
        slope = load_entry(problem.alibi, rows.head).to(tl.float32)
    logits = biased(
        _load(scores_ptr, scores.key_stride, rows, first, CONFIG.keys), first, column, position, slope, problem
    )
    if problem.mask is not None:
        mask_ptr = row_pointers(problem.mask, rows.batch, rows.head, rows.query, CONFIG.align)
        logits = masked(logits, first, mask_ptr, rows.exists, rows.k_len, problem.mask.key_stride, 2)
    return bounded(logits, first, column, position, rows.k_len, problem.window, CAUSAL)


@triton.jit
def softmax_kernel(scores, problem, out, CAUSAL: tl.constexpr, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    rows = _own_rows(out, CONFIG)
    position = rows.query.to(tl.int32) + (rows.k_len - out.q_len)
    if CONFIG.one_pass:
        logits = _load_logits(scores, problem, rows, position, 0, CAUSAL, CONFIG)
        shift = finite_or_zero(tl.max(logits, 1))
        weights = tl.exp(logits - shift[:, None])
        _store(weights * normalizer_of(shift, tl.sum(weights, 1), 1.0, problem.sinks, rows.head)[:, None], rows, 0)
    else:
        row_max, row_sum = tl.full([CONFIG.rows], float("-inf"), tl.float32), tl.zeros([CONFIG.rows], tl.float32)
        for first in runtime_range(0, rows.k_len, CONFIG.keys):
            logits = _load_logits(scores, problem, rows, position, first, CAUSAL, CONFIG)
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            shift = finite_or_zero(new_max)
            row_sum = row_sum * tl.exp(row_max - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
            row_max = new_max
        normalizer = normalizer_of(row_max, row_sum, 1.0, problem.sinks, rows.head)
        for first in runtime_range(0, rows.k_len, CONFIG.keys):
            logits = _load_logits(scores, problem, rows, position, first, CAUSAL, CONFIG)
            _store(tl.exp(logits - finite_or_zero(row_max)[:, None]) * normalizer[:, None], rows, first)


@triton.jit
def _load_probs_and_grad(probs, grad, rows, first, CONFIG: tl.constexpr):
    probs_ptr = row_pointers(probs, rows.batch, rows.head, rows.query, CONFIG.align)
    grad_ptr = row_pointers(grad, rows.batch, rows.head, rows.query, CONFIG.align)
    probs_tile = _load(probs_ptr, probs.key_stride, rows, first, CONFIG.keys)
    return probs_tile, tl.where(probs_tile == 0, 0.0, _load(grad_ptr, grad.key_stride, rows, first, CONFIG.keys))


@triton.jit
def softmax_gradient_kernel(probs, grad, out, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    rows = _own_rows(out, CONFIG)
    if CONFIG.one_pass:
        probs_tile, grad_tile = _load_probs_and_grad(probs, grad, rows, 0, CONFIG)
        _store(probs_tile * (grad_tile - sum_of_products(probs_tile * grad_tile, 1)[:, None]), rows, 0)
    else:
        mean = tl.zeros([CONFIG.rows], tl.float32)
        for first in runtime_range(0, rows.k_len, CONFIG.keys):
            probs_tile, grad_tile = _load_probs_and_grad(probs, grad, rows, first, CONFIG)
            mean += sum_of_products(probs_tile * grad_tile, 1)
        for first in runtime_range(0, rows.k_len, CONFIG.keys):
            probs_tile, grad_tile = _load_probs_and_grad(probs, grad, rows, first, CONFIG)
            _store(probs_tile * (grad_tile - mean[:, None]), rows, first)


def _launch_over_rows(
    kernel: Any, out: torch.Tensor, matrices: list[ScoreMatrix | None], **arguments: Any
) -> list[Launch]:
    """`matrices` are those among the arguments."""
    batch, heads, q_len, k_len = out.shape
    if not k_len:
        return []
    tile, one_pass = softmax_tile(k_len)
    launch = Launch(
        kernel,
        batch * heads * ceil_div(q_len, tile.rows),
        out=Output(out, heads, q_len, k_len),
        CONFIG=Config(tile.rows, tile.keys, one_pass, row_alignment(k_len, matrices)),
        **arguments,
        **tile.compiler_options(),
    )
    return [launch]


@softmax_op.plan
def plan_softmax(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, window: int | None, alibi: torch.Tensor | None,
    softcap: float | None, sinks: torch.Tensor | None, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    k_len = out.shape[3]
    problem = Problem(
        mask=None if mask is None else score_matrix(mask, k_len),
        alibi=vector(alibi),
        sinks=vector(sinks),
        softcap=None if softcap is None else minimum(softcap, MAX_SOFTCAP),
        window=None if window is None else minimum(window, k_len),
    )
    matrix = score_matrix(scores, k_len)
    return _launch_over_rows(softmax_kernel, out, [matrix, problem.mask], scores=matrix, problem=problem, CAUSAL=causal)


@softmax_gradient_op.plan
def plan_softmax_gradient(probs: torch.Tensor, grad: torch.Tensor, out: torch.Tensor) -> list[Launch]:
    matrices = {"probs": score_matrix(probs, out.shape[3]), "grad": score_matrix(grad, out.shape[3])}
    return _launch_over_rows(softmax_gradient_kernel, out, [*matrices.values()], **matrices)
