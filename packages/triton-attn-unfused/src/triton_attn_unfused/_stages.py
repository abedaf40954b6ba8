"""The three stages of attention. What passes between them is an ordinary tensor, free to read or edit."""

from typing import Any, cast

import torch

from ._checks import Mask, Scores, Sequences, check_groups, check_products, check_sizes, check_softmax, scale_or_default
from ._runtime.autograd import (
    USE_REFERENCE,
    apply,
    refuse_gradients,
    refuse_second_derivative,
    restored,
    savable,
    save,
    wants_gradient,
)
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, check_dtype, check_tensor
from ._runtime.operation import operation
from ._runtime.plan import Result
from ._torch import formulas


@operation(outs=0, for_gradient=USE_REFERENCE)
def scores_op(q: Sequences, k: Sequences, scale: float | None, dtype: torch.dtype) -> Result:
    shape = check_products(q, k, scale)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    return Result("out", shape, dtype)


@operation(outs=0, for_gradient=USE_REFERENCE)
def softmax_op(
    scores: Scores, mask: Mask, causal: bool, window: int | None, alibi: torch.Tensor | None, softcap: float | None,
    sinks: torch.Tensor | None, dtype: torch.dtype | None,
) -> Result:  # fmt: skip
    check_tensor("scores", scores, ["batch", "heads", "q_len", "k_len"], dtypes=FLOAT_DTYPES)
    check_sizes("scores", scores.shape[2:])
    check_softmax(tuple(scores.shape), scores.device, mask, causal, window, alibi, softcap, sinks)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    return Result("out", tuple(scores.shape), dtype or scores.dtype)


@operation(outs=0, for_gradient=USE_REFERENCE)
def weighted_sum_op(probs: Scores, v: Sequences, dtype: torch.dtype | None) -> Result:
    check_tensor("probs", probs, ["batch", "heads", "q_len", "k_len"], dtypes=FLOAT_DTYPES)
    batch, heads, q_len, k_len = probs.shape
    check_tensor("v", v, [batch, k_len, "kv_heads", "v_dim"], dtypes=FLOAT_DTYPES, device=probs.device)
    check_groups("v", v.shape[2], heads)
    check_sizes("probs", [q_len, k_len])
    check_sizes("v", [], v.shape[3])
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    return Result("out", (batch, q_len, heads, v.shape[3]), dtype or v.dtype)


@operation(outs=0, for_gradient=USE_REFERENCE)
def softmax_gradient_op(probs: Scores, grad: Scores, dtype: torch.dtype) -> Result:
    return Result("out", tuple(probs.shape), dtype)


def sum_over_keys(matrix: torch.Tensor, per_key: torch.Tensor, backend: Backend) -> torch.Tensor:
    """`matrix @ per_key`, as float32 `[batch, q_len, heads, dim]`."""
    return weighted_sum_op(matrix, per_key, torch.float32, backend)


def sum_over_queries(matrix: torch.Tensor, per_query: torch.Tensor, kv_heads: int, backend: Backend) -> torch.Tensor:
    """`matrix.mT @ per_query`, summed over each key head's group too, as float32 `[batch, k_len, kv_heads, dim]`."""
    batch, heads, q_len, k_len = matrix.shape
    rows = heads // max(kv_heads, 1) * q_len
    per_row = per_query.transpose(1, 2).reshape(batch, kv_heads, rows, per_query.shape[3]).transpose(1, 2)
    return sum_over_keys(matrix.reshape(batch, kv_heads, rows, k_len).transpose(2, 3), per_row, backend)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, scale: float | None, dtype: torch.dtype, backend: Backend
    ) -> torch.Tensor:
        result = scores_op(q, k, scale, dtype, backend)
        save(ctx, q, k, scale, backend)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        (q, k, scale, backend), q_grad, k_grad = restored(ctx), None, None
        scale = scale_or_default(scale, q.shape[3])
        if ctx.needs_input_grad[0]:
            q_grad = (sum_over_keys(grad, k, backend) * scale).to(q.dtype)
        if ctx.needs_input_grad[1]:
            k_grad = (sum_over_queries(grad, q, k.shape[2], backend) * scale).to(k.dtype)
        return q_grad, k_grad, None, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, dtype: torch.dtype | None, scores: torch.Tensor, *options: Any
    ) -> torch.Tensor:
        probs, (mask, causal, window, alibi, softcap, sinks) = softmax_op(scores, *options, dtype, backend), options
        kept = scores if softcap is not None or (sinks is not None and sinks.requires_grad) else None
        save(ctx, backend, scores.dtype, probs, kept, mask, causal, window, savable(alibi), softcap, savable(sinks))
        return probs

    @staticmethod
    def backward(ctx: Any, probs_grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        backend, dtype, probs, scores, mask, causal, window, alibi, softcap, sinks = restored(ctx)
        (for_mask, *_, for_sinks), sinks_grad = ctx.needs_input_grad[3:], None
        if for_sinks:
            offset = scores.shape[3] - scores.shape[2]
            logits = formulas.logits_from_scores(scores.float(), mask, causal, window, alibi, softcap, offset)
            lse = formulas.with_sink_column(logits, sinks).logsumexp(3)
            sinks_grad = formulas.sinks_gradient(sinks, lse, probs, probs_grad)
        grad = softmax_gradient_op(
            probs, probs_grad, torch.float32 if for_mask or softcap is not None else dtype, backend
        )
        mask_grad = grad.sum_to_size(mask.shape).to(mask.dtype, copy=True) if for_mask else None
        if softcap is not None:
            grad = formulas.through_softcap(grad, scores, softcap)
        return None, None, grad.to(dtype), mask_grad, *[None] * 4, sinks_grad


class WeightedSum(torch.autograd.Function):
    """`known` is the result, if another kernel has it already."""

    @staticmethod
    def forward(
        ctx: Any,
        probs: torch.Tensor,
        v: torch.Tensor,
        dtype: torch.dtype | None,
        backend: Backend,
        known: torch.Tensor | None,
    ) -> torch.Tensor:
        result = weighted_sum_op(probs, v, dtype, backend) if known is None else known.clone()
        save(ctx, probs, v, backend)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        (probs, v, backend), probs_grad, v_grad = restored(ctx), None, None
        if ctx.needs_input_grad[0]:
            common = torch.promote_types(grad.dtype, v.dtype)
            probs_grad = scores_op(grad.to(common), v.to(common), 1.0, probs.dtype, backend)
        if ctx.needs_input_grad[1]:
            v_grad = sum_over_queries(probs, grad, v.shape[2], backend).to(v.dtype)
        return probs_grad, v_grad, None, None, None


def scores(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    scale: float | None = None,
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Compute `scale * q . k` for every query and key. This is the first stage of attention.

    The products are summed in float32. Gradients flow to q and k.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype. Query head h reads key head `h // (heads / kv_heads)`.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        dtype: the result's dtype, which is float16, bfloat16 or float32. Large scores overflow float16.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The scores, `[batch, heads, q_len, k_len]`.
    """
    if wants_gradient(q, k):
        return cast(torch.Tensor, apply(_Scores, q, k, scale, dtype, backend))
    return scores_op(q, k, scale, dtype, backend)


def softmax(
    scores: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Turn scores into probabilities with a masked softmax over the keys. This is the second stage of attention.

    The softmax is computed in float32. `softcap` applies first, and then `alibi` and `mask`. Gradients flow to
    `scores`, `sinks` and an additive mask.

    Args:
        scores: `[batch, heads, q_len, k_len]`, in float16, bfloat16 or float32.
        mask: a boolean or float tensor that broadcasts to `[batch, heads, q_len, k_len]`, as in `attention`.
        causal: whether to hide the keys after each query, as in `attention`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        dtype: the result's dtype, which is float16, bfloat16 or float32. The default is that of `scores`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The probabilities, `[batch, heads, q_len, k_len]`. A query with nothing to attend to gives a row of zeros.
    """
    if not wants_gradient(scores, mask, alibi, sinks):
        return softmax_op(scores, mask, causal, window, alibi, softcap, sinks, dtype, backend)
    refuse_gradients(alibi=alibi)
    return cast(torch.Tensor, apply(_Softmax, backend, dtype, scores, mask, causal, window, alibi, softcap, sinks))


def weighted_sum(
    probs: torch.Tensor, v: torch.Tensor, *, dtype: torch.dtype | None = None, backend: Backend = "auto"
) -> torch.Tensor:
    """Compute `probs @ v`. This is the third stage of attention.

    The products are summed in float32. Gradients flow to `probs` and v.

    Args:
        probs: `[batch, heads, q_len, k_len]`, in float16, bfloat16 or float32. Float32 weights keep 22 bits of
            precision when they multiply 16-bit values.
        v: `[batch, k_len, kv_heads, v_dim]`, in any of those dtypes. Head h reads value head `h // (heads / kv_heads)`.
        dtype: the result's dtype, which is one of the same three. The default is v's.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The output, `[batch, q_len, heads, v_dim]`.
    """
    if wants_gradient(probs, v):
        return cast(torch.Tensor, apply(WeightedSum, probs, v, dtype, backend, None))
    return weighted_sum_op(probs, v, dtype, backend)
