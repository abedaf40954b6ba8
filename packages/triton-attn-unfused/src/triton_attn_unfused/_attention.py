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
from ._runtime.autograd import (
    apply,
    in_order,
    refuse_gradients,
    refuse_second_derivative,
    restored,
    savable,
    save,
    wanted_gradients,
    wants_gradient,
)
from ._runtime.backend import Backend
from ._stages import WeightedSum
from ._torch.formulas import without_padding


def _savable(inputs: tuple[Any, ...]) -> list[Any]:
    named = zip(attention_op.declaration.inputs, inputs, strict=True)
    return [savable(given) if each.name in ("alibi", "sinks") else given for each, given in named]


class _Fused(torch.autograd.Function):
    """Attention with the fused backward pass, which needs the Triton back end and gives a mask no gradient."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, *inputs: Any) -> torch.Tensor:
        out, stats = attention_with_stats_op(*inputs, backend)
        save(ctx, out.clone(), stats, *_savable(inputs), backend)  # a copy, since the caller may change it in place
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
        results = attention_with_probs_op(*inputs, backend) if with_probs else attention_op(*inputs, None, backend)
        save(ctx, backend, with_probs, *_savable(inputs))
        return results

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
    """Compute `softmax(logits) @ v` without storing the probabilities, in memory that is linear in length.

    Query n has the position `i = n + k_len - q_len`, so the queries line up with the last keys. In head h, its logit
    for key j is `softcap * tanh(scale * q . k / softcap) - alibi[h] * |i - j| + mask`.

    If there are more than 512 keys and too few queries to fill the GPU, the keys are divided among programs (split-K).
    That takes a second launch and up to some tens of MB of scratch memory, and the last bits of a result can then
    depend on the batch size.

    Gradients flow to q, k, v, `sinks` and an additive mask. The backward pass is fused and stores no probabilities. It
    keeps the inputs, a copy of the output, and two floats for each query and head, and its gradients are the same bit
    for bit in every run. A mask that requires grad gets the slower backward pass of `attention_with_probs` instead.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype. Query head h reads key head `h // (heads / kv_heads)`.
        v: `[batch, k_len, kv_heads, v_dim]`, in q's dtype.
        mask: a tensor that broadcasts to `[batch, heads, q_len, k_len]`. In a boolean mask, True means "attend". A
            float mask is added to the logits. A padding mask is one that broadcasts over heads and queries, such as
            `[batch, 1, 1, k_len]`. If it hides a key with False or -inf, a NaN or infinity in that key or its value
            reaches neither the results nor the gradients.
        causal: whether to keep only the keys with `j <= i`. The last query then sees every key.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, which keeps only the keys with `i - window < j <= i`. It needs `causal`.
        alibi: `[heads]` floats, the ALiBi slope of each head. With grad enabled, it must not require grad.
        softcap: a positive soft cap on the scaled scores, or None for no cap. A cap over 2^100 counts as 2^100.
        sinks: `[heads]` floats. Each is a logit that joins its head's softmax denominator, and is neither scaled nor
            capped. A sink over 1e38 counts as 1e38.
        dropout: the chance that a probability is set to zero. The others are divided by `1 - dropout`. It always
            applies, so pass 0 when not training. One more launch draws an int64 seed for each query and head from
            torch's generator. So dropout follows `torch.manual_seed`, works under checkpointing, and differs in each
            replay of a CUDA graph. It does not drop the same probabilities as PyTorch's dropout would.
        batch_invariant: whether to give a query the same bits whatever the other queries and the batch are, provided
            that its keys keep their indices. This turns off split-K and the Hopper kernels, so calls can take longer.
        out: `[batch, q_len, heads, v_dim]` in q's dtype, to hold the result. With grad enabled, it is refused if any
            input requires grad.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The output, `[batch, q_len, heads, v_dim]` in q's dtype. A query with nothing to attend to gives zeros.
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
    """Compute `attention`, and return its probabilities too.

    The probabilities are written once, and no other tensor of their size is allocated. A call that uses split-K, as
    described in `attention`, makes three launches and needs scratch memory.

    Gradients flow through both results to q, k, v, `sinks` and an additive mask. The output's gradient passes through
    `probs`, so `probs.retain_grad()` and hooks see what they would in eager PyTorch. The backward pass keeps `probs`,
    allocates a gradient of the same size, and works on one chunk of queries at a time. A chunk needs three float32
    matrices `[batch, heads, chunk, k_len]`, or four with dropout or a gradient for `sinks`. Each takes up to 512 MiB,
    or more if a chunk would otherwise have fewer than 256 queries.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype.
        v: `[batch, k_len, kv_heads, v_dim]`, in q's dtype.
        mask: a boolean or float tensor that broadcasts to `[batch, heads, q_len, k_len]`, as in `attention`.
        causal: whether to hide the keys after each query, as in `attention`.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        dropout: the chance that a probability is set to zero, as in `attention`.
        batch_invariant: whether to make a query's bits independent of the batch, as in `attention`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        out: `[batch, q_len, heads, v_dim]` in q's dtype. It can differ from `attention`'s in the last bit or two.
        probs: `[batch, heads, q_len, k_len]` in q's dtype, after any dropout. A sink has no column, so with `sinks`
            each row sums to less than 1.
    """
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    if not wants_gradient(q, k, v, mask, alibi, sinks):
        return attention_with_probs_op(*with_dropout(inputs, dropout), backend)
    refuse_gradients(alibi=alibi)
    out, probs = apply(_Chunked, backend, True, *with_dropout(inputs, dropout))
    return apply(WeightedSum, probs, without_padding(v, mask), None, backend, out.detach()), probs
