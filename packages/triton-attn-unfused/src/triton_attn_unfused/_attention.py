"""The three stages as one operation, with or without its probabilities."""

from typing import Any, cast

import torch

from ._attention_backward import attention_gradients
from ._checks import Mask, Sequences, check_logits, check_sizes
from ._formulas import without_padding
from ._runtime.autograd import USE_REFERENCE, apply, refuse_gradients, refuse_second_derivative, wants_gradient
from ._runtime.backend import Backend
from ._runtime.checks import check_bool, check_tensor
from ._runtime.operation import operation
from ._runtime.plan import Result
from ._stages import WeightedSum


def _check_values(v: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> Result:
    """Return the output that they give."""
    batch, q_len, heads, _ = q.shape
    check_tensor("v", v, [batch, k.shape[1], k.shape[2], "v_dim"], dtypes=[q.dtype], device=q.device)
    check_sizes("v", [], v.shape[3])
    return Result("out", (batch, q_len, heads, v.shape[3]), q.dtype)


@operation(for_gradient=USE_REFERENCE)
def attention_op(
    q: Sequences,
    k: Sequences,
    v: Sequences,
    mask: Mask,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
) -> Result:
    check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks)
    check_bool("batch_invariant", batch_invariant)
    return _check_values(v, q, k)


@operation(outs=0, for_gradient=USE_REFERENCE)
def attention_with_probs_op(
    q: Sequences,
    k: Sequences,
    v: Sequences,
    mask: Mask,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
) -> tuple[Result, Result]:
    shape = check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks)
    check_bool("batch_invariant", batch_invariant)
    return _check_values(v, q, k), Result("probs", shape, q.dtype)


@operation(outs=0, for_gradient=USE_REFERENCE)
def key_mass_op(
    q: Sequences,
    k: Sequences,
    mask: Mask,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> Result:
    batch, heads, _, k_len = check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks)
    return Result("mass", (batch, heads, k_len), torch.float32)


class _Attention(torch.autograd.Function):
    """Keeps only its inputs.

    Only its last result has a gradient. An output beside probabilities gets its own through them, as in the formula.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        causal: bool,
        scale: float | None,
        window: int | None,
        alibi: torch.Tensor | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
        batch_invariant: bool,
        with_probs: bool,
        backend: Backend,
    ) -> Any:
        inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
        results = attention_with_probs_op(*inputs, backend) if with_probs else attention_op(*inputs, None, backend)
        ctx.save_for_backward(q, k, v, mask, alibi, sinks)
        ctx.options = causal, scale, window, softcap, with_probs, backend
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        refuse_second_derivative()
        q, k, v, mask, alibi, sinks = ctx.saved_tensors
        causal, scale, window, softcap, with_probs, backend = ctx.options
        for_q, for_k, for_v, for_mask = ctx.needs_input_grad[:4]
        inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks
        wanted = for_q, for_k, for_v and not with_probs, for_mask
        found = attention_gradients((grads[-1], *inputs, with_probs, *wanted, backend))
        return *[grad if needed else None for grad, needed in zip(found, wanted, strict=True)], *[None] * 9


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `softmax(logits) @ v` as `[batch, q_len, heads, v_dim]`, in memory linear in length.

    For key j and `i = query + k_len - q_len`, the logit is
    `softcap * tanh(scale * q . k / softcap) - alibi[h] * |i - j| + mask`. A row with nothing to attend gives zeros.
    Gradients flow to q, k, v and an additive mask.

    Args:
        q: `[batch, q_len, heads, dim]` in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]` in q's dtype. Head h reads key head `h // (heads / kv_heads)`.
        v: `[batch, k_len, kv_heads, v_dim]` in q's dtype.
        mask: broadcasts to `[batch, heads, q_len, k_len]`; boolean (True attends) or additive. NaN in what it hides
            never shows if it is a padding mask, which broadcasts over heads and queries.
        causal: keep only `j <= i`, so the last query sees every key.
        scale: `dim ** -0.5` by default.
        window: with `causal`, keep only `i - window < j <= i`.
        alibi: `[heads]`, a slope per head.
        softcap: a positive bound on the scaled product, or None for none.
        sinks: `[heads]`, a logit for each head that is neither scaled nor capped, and joins the denominator.
        batch_invariant: make a query's bits independent of the rest of the batch. Small batches then take longer.
        out: where to put the result, if no gradient is needed.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    if not wants_gradient(q, k, v, mask, alibi, sinks, out):
        return attention_op(q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant, out, backend)
    refuse_gradients(alibi=alibi, sinks=sinks, out=out)
    if out is not None:
        raise ValueError("out must be None when an input requires grad, got one: leave it out, or use torch.no_grad()")
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    return cast(torch.Tensor, apply(_Attention, *inputs, False, backend))


def attention_with_probs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    batch_invariant: bool = False,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `attention`'s output, and the probabilities `[batch, heads, q_len, k_len]` in q's dtype.

    They are written once, and nothing else of their size is. There is no column for a sink, so with one a row sums to
    less than 1. Gradients flow through both results, and those of the output pass through `probs`.
    """
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    if not wants_gradient(q, k, v, mask, alibi, sinks):
        return attention_with_probs_op(*inputs, backend)
    refuse_gradients(alibi=alibi, sinks=sinks)
    out, probs = apply(_Attention, *inputs, True, backend)
    return apply(WeightedSum, probs, without_padding(v, mask), None, backend, out.detach()), probs


def key_mass(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return each key's probability summed over the queries, float32 `[batch, heads, k_len]`, in linear memory.

    The options are those of `attention`. It has no gradient, so with grad enabled it refuses an input that wants one.
    """
    if wants_gradient(q, k, mask, alibi, sinks):
        refuse_gradients(q=q, k=k, mask=mask, alibi=alibi, sinks=sinks)
    return key_mass_op(q, k, mask, causal, scale, window, alibi, softcap, sinks, backend)
