"""The three stages as one call, with or without its probabilities, and the autograd functions behind it."""

from typing import Any, cast

import torch

from ._attention_ops import (
    attention_op,
    attention_with_probs_op,
    attention_with_stats_op,
    fused_gradients_op,
    with_dropout,
)
from ._chunked_backward import chunked_gradients
from ._formulas import without_padding
from ._runtime.autograd import (
    apply,
    in_order,
    refuse_gradients,
    refuse_second_derivative,
    restored,
    save,
    wanted_gradients,
    wants_gradient,
)
from ._runtime.backend import Backend
from ._stages import WeightedSum


class _Fused(torch.autograd.Function):
    """Attention with the fused backward pass, which needs the Triton back end and gives a mask no gradient."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, *inputs: Any) -> torch.Tensor:
        out, stats = attention_with_stats_op(*inputs, backend)
        save(ctx, out.clone(), stats, *inputs, backend)  # a copy, since the caller may change the output in place
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        q_grad, k_grad, v_grad, sink_terms = fused_gradients_op(out_grad, *restored(ctx))
        sinks_grad = sink_terms.sum((0, 2)) if sink_terms.ndim > 1 else None
        return in_order(ctx, attention_op.declaration, q=q_grad, k=k_grad, v=v_grad, sinks=sinks_grad)


class _Chunked(torch.autograd.Function):
    """Attention with the chunked backward pass, which keeps only the inputs.

    Only its last result has a gradient. An output beside probabilities gets its own through them, as in the formula.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, with_probs: bool, *inputs: Any) -> Any:
        save(ctx, backend, with_probs, *inputs)
        return attention_with_probs_op(*inputs, backend) if with_probs else attention_op(*inputs, None, backend)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        refuse_second_derivative()
        (backend, with_probs, *inputs), wanted = restored(ctx), wanted_gradients(ctx, attention_op.declaration)
        flags = "q" in wanted, "k" in wanted, "v" in wanted and not with_probs, "mask" in wanted, "sinks" in wanted
        q, k, v, mask, sinks = chunked_gradients((grads[-1], *inputs, with_probs, *flags, backend))
        return in_order(ctx, attention_op.declaration, q=q, k=k, v=None if with_probs else v, mask=mask, sinks=sinks)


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
    dropout: float = 0.0,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `softmax(logits) @ v` as `[batch, q_len, heads, v_dim]`, in memory linear in length.

    For key j and `i = query + k_len - q_len`, the logit is
    `softcap * tanh(scale * q . k / softcap) - alibi[h] * |i - j| + mask`. A row with nothing to attend gives zeros.
    Gradients flow to q, k, v, `sinks` and an additive mask.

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
        dropout: the chance that a probability becomes zero. The others are divided by `1 - dropout`. It draws from
            torch's generator, and applies whether or not a module is training.
        batch_invariant: make a query's bits independent of the rest of the batch. Small batches then take longer.
        out: where to put the result, if no gradient is needed.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    if not wants_gradient(q, k, v, mask, alibi, sinks, out):
        return attention_op(*with_dropout(inputs, dropout, out), out, backend)
    refuse_gradients(alibi=alibi, out=out)
    if out is not None:
        raise ValueError("out must be None when an input requires grad, got one: leave it out, or use torch.no_grad()")
    if attention_op.runs_kernels(q, backend) and not wants_gradient(mask):
        return cast(torch.Tensor, apply(_Fused, backend, *with_dropout(inputs, dropout)))
    return cast(torch.Tensor, apply(_Chunked, backend, False, *with_dropout(inputs, dropout)))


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
    dropout: float = 0.0,
    batch_invariant: bool = False,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `attention`'s output, and the probabilities `[batch, heads, q_len, k_len]` in q's dtype.

    They are written once, and nothing else of their size is. There is no column for a sink, so with one a row sums to
    less than 1. With `dropout` they are the probabilities after it. Gradients flow through both results, and those of
    the output pass through `probs`.
    """
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    if not wants_gradient(q, k, v, mask, alibi, sinks):
        return attention_with_probs_op(*with_dropout(inputs, dropout), backend)
    refuse_gradients(alibi=alibi)
    out, probs = apply(_Chunked, backend, True, *with_dropout(inputs, dropout))
    return apply(WeightedSum, probs, without_padding(v, mask), None, backend, out.detach()), probs
