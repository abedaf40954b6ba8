"""The three stages as one operation, with or without its probabilities."""

from typing import Any, cast

import torch

from . import reference
from ._attention_backward import attention_gradients
from ._autograd import apply, refuse_gradients, refuse_second_derivative, wants_gradient
from ._checks import OPTION_SETTINGS, OPTION_TENSORS, check_attention, check_attention_with_probs, check_key_mass
from ._runtime.backend import Backend
from ._runtime.operation import Operation
from ._stages import WeightedSum

_PARAMETERS = f"Tensor q, Tensor k, Tensor v, {OPTION_TENSORS}", OPTION_SETTINGS

_attention: Operation[torch.Tensor] = Operation(
    "attention",
    *_PARAMETERS,
    results=1,
    check=check_attention,
    plan="attention_plan.plan_attention",
    reference=reference.attention,
)
_attention_with_probs: Operation[tuple[torch.Tensor, torch.Tensor]] = Operation(
    "attention_with_probs",
    *_PARAMETERS,
    results=2,
    check=check_attention_with_probs,
    plan="attention_plan.plan_attention_with_probs",
    reference=reference.attention_with_probs,
)
_key_mass: Operation[torch.Tensor] = Operation(
    "key_mass",
    f"Tensor q, Tensor k, {OPTION_TENSORS}",
    OPTION_SETTINGS,
    results=1,
    check=check_key_mass,
    plan="attention_plan.plan_key_mass",
    reference=reference.key_mass,
)


class _Attention(torch.autograd.Function):
    """Keeps only its inputs. They are followed by the settings, the back end, and whether to return probs.

    Only its last result has a gradient. An output beside probabilities gets its own through them, as in the formula.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs, ctx.settings, ctx.backend, ctx.with_probs = arguments[:6], arguments[6:10], *arguments[10:]
        results = (_attention_with_probs if ctx.with_probs else _attention)(inputs, ctx.settings, ctx.backend)
        ctx.save_for_backward(*inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        refuse_second_derivative()
        wanted = list(ctx.needs_input_grad[:4])
        wanted[2] = wanted[2] and not ctx.with_probs
        found = attention_gradients(grads[-1], *ctx.saved_tensors, *ctx.settings, ctx.with_probs, wanted, ctx.backend)
        return *[grad if needed else None for grad, needed in zip(found, wanted, strict=True)], *[None] * 8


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
        mask: broadcasts to `[batch, heads, q_len, k_len]`; boolean (True attends) or additive.
        causal: keep only `j <= i`, so the last query sees every key.
        scale: `dim ** -0.5` by default.
        window: with `causal`, keep only `i - window < j <= i`.
        alibi: `[heads]`, a slope per head.
        softcap: a positive bound on the scaled product, or None for none.
        sinks: `[heads]`, a logit for each head that is neither scaled nor capped, and joins the denominator.
        out: where to put the result, if no gradient is needed.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    inputs, settings = (q, k, v, mask, alibi, sinks), (causal, scale, window, softcap)
    if not wants_gradient(*inputs, out):
        return _attention(inputs, settings, backend, out)
    refuse_gradients(alibi=alibi, sinks=sinks, out=out)
    if out is not None:
        raise ValueError("out must be None when an input requires grad, got one: leave it out, or use torch.no_grad()")
    return cast(torch.Tensor, apply(_Attention, *inputs, *settings, backend, False))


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
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `attention`'s output, and the probabilities `[batch, heads, q_len, k_len]` in q's dtype.

    They are written once, and nothing else of their size is. There is no column for a sink, so with one a row sums to
    less than 1. Gradients flow through both results, and those of the output pass through `probs`.
    """
    inputs, settings = (q, k, v, mask, alibi, sinks), (causal, scale, window, softcap)
    if not wants_gradient(*inputs):
        return _attention_with_probs(inputs, settings, backend)
    refuse_gradients(alibi=alibi, sinks=sinks)
    out, probs = apply(_Attention, *inputs, *settings, backend, True)
    return apply(WeightedSum, probs, v, None, backend, out.detach()), probs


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
    return _key_mass((q, k, mask, alibi, sinks), (causal, scale, window, softcap), backend)
