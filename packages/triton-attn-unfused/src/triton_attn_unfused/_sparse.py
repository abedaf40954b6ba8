"""Attention to the slots of a cache that each query has selected, and its autograd function."""

from typing import Any, cast

import torch

from ._runtime.autograd import (
    apply,
    in_order,
    is_being_exported,
    may_be_from_inference_mode,
    refuse_second_derivative,
    restored,
    savable,
    save,
    wanted_gradients,
    wants_gradient,
)
from ._runtime.backend import Backend
from ._sparse_ops import sparse_attention_op, sparse_attention_with_probs_op, sparse_gradients_op

_CACHES = ("k_cache", "v_cache", "extra_cache")


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = sparse_attention_op(*inputs, None, backend)
        kept = [savable(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        save(ctx, out.clone(), lse.clone(), *kept, backend)  # copies, since the caller may change them in place
        return out, lse

    @staticmethod
    def backward(ctx: Any, out_grad: torch.Tensor, lse_grad: torch.Tensor) -> Any:
        refuse_second_derivative("use triton_attn_unfused.reference.attention, with a mask of the selected keys")
        (out, lse, *call), wanted = restored(ctx), wanted_gradients(ctx, sparse_attention_op.declaration)
        *grads, sink_terms = sparse_gradients_op(
            out_grad, lse_grad, out, lse, *[name in wanted for name in _CACHES], *call
        )
        by_name = {name: grad.to(out.dtype) for name, grad in zip(("q", *_CACHES), grads, strict=True)}
        return in_order(ctx, sparse_attention_op.declaration, **by_name, sinks=sink_terms.sum(0))


def _can_give_gradient(q: torch.Tensor, caches: tuple[Any, ...], scales: tuple[Any, ...]) -> bool:
    """Otherwise the forward call still works, and `backward` raises. A cache is too large to save as a copy."""
    tensors = [each for each in caches if isinstance(each, torch.Tensor)]
    quantized = [each for each in tensors if each.dtype != getattr(q, "dtype", None)]
    can_be_saved = not any(may_be_from_inference_mode(each) for each in tensors)
    return can_be_saved and not wants_gradient(*quantized, *scales) and not is_being_exported()


def sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    paged: bool = False,
    format: str | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
    counts: torch.Tensor | None = None,
    extra_cache: torch.Tensor | None = None,
    extra_slots: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    extra_format: str | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output `[queries, heads, v_dim]`, and each softmax's natural log-sum-exp, float32 `[queries, heads]`.

    The rows are read where they lie. A query with nothing to attend gives zeros, and an lse of its sink or -inf.
    Gradients flow through both results to q, `sinks` and each cache in q's dtype.

    Args:
        q: `[queries, heads, dim]` in float16, bfloat16 or float32.
        k_cache: `[slots, kv_heads, dim]` in q's dtype or in fp8. Head h reads key head `h // (heads / kv_heads)`.
            One key head needs no axis. Or the bytes of a row `format`.
        v_cache: likewise, `v_dim` wide. If it is `k_cache[..., :512]`, as in MLA, each row is read once.
            With a row format, pass the same cache again.
        slots: int32 or int64 `[queries, k]` or `[queries, kv_heads, k]`. One that is negative or past the end is
            padding. A repeat counts twice.
        scale: `dim ** -0.5` by default.
        sinks: `[heads]`, a logit for each head that is not scaled and joins the denominator.
        paged: whether every cache has `[pages, page_size]` in place of `[slots]`.
        format: the name of the format that `kv_copy.scatter_mla_fp8` wrote; for 656-byte rows, `"v32"` by default.
            q is then bfloat16 with a dim of 512, or in `"v32"` 576 to read the rope too. v_dim is 512.
        k_scale: what an fp8 `k_cache` is multiplied by: a float, or a tensor with one value or one per key head.
        v_scale: likewise, for `v_cache`.
        cache_dtype: the fp8 dtype that the bytes of a uint8 `k_cache` and `v_cache` stand for.
        counts: int32 or int64 `[queries]`, how many of each query's first slots count.
        extra_cache: more keys for the same softmax, in q's dtype or a row format. Their first `v_dim` elements are
            their values.
        extra_slots: like `slots`, for `extra_cache`.
        extra_counts: like `counts`, for `extra_slots`.
        extra_format: like `format`, for `extra_cache`.
        batch_invariant: make a query's bits independent of the rest of the batch. Small batches then take longer.
        out: where to put the output. It records no gradient.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    inputs = (
        q, k_cache, v_cache, slots, scale, sinks, paged, format, k_scale, v_scale, cache_dtype, counts,
        extra_cache, extra_slots, extra_counts, extra_format, batch_invariant,
    )  # fmt: skip
    records = out is None and wants_gradient(q, k_cache, v_cache, sinks, extra_cache)
    if records and _can_give_gradient(q, (k_cache, v_cache, extra_cache), (k_scale, v_scale)):
        return cast(tuple[torch.Tensor, torch.Tensor], apply(_SparseAttention, backend, *inputs))
    return sparse_attention_op(*inputs, out, backend)


def sparse_attention_with_probs(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    paged: bool = False,
    format: str | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
    counts: torch.Tensor | None = None,
    extra_cache: torch.Tensor | None = None,
    extra_slots: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    extra_format: str | None = None,
    batch_invariant: bool = False,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `sparse_attention`'s output, and the probabilities `[queries, heads, k]` in q's dtype.

    The columns for `extra_slots` come last. Padding has probability zero. There is no column for the sink, so with
    one a row sums to less than 1. It has no gradient: `backward` through a result raises.
    """
    return sparse_attention_with_probs_op(
        q, k_cache, v_cache, slots, scale, sinks, paged, format, k_scale, v_scale, cache_dtype, counts,
        extra_cache, extra_slots, extra_counts, extra_format, batch_invariant, backend,
    )  # fmt: skip
