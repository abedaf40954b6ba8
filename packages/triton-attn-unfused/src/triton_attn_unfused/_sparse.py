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
        # Copies, since the caller may change the results in place.
        save(ctx, out.clone(), lse.clone(), *[savable(each) for each in inputs], backend)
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
    """Attend from each query to the slots of a KV cache that were chosen for it.

    The kernel reads the chosen rows straight from the cache, with no copy. A NaN in any other slot never reaches the
    result. If there are too few queries to fill the GPU, each query's slots are divided among programs (split-K). That
    takes a second launch and scratch memory, and the last bits of a result can then depend on the batch.

    Gradients flow through both results to q, `sinks` and each cache that is in q's dtype. The backward pass keeps a
    copy of the results and needs a float32 buffer for each gradient, but copies no rows. It adds to the caches'
    gradients atomically, so their last bits can differ from run to run. It starts from the float32 `lse`, so with
    logits near 1e6 the gradients are about 1% off, and the error grows with the logits.

    In these cases there is no gradient, so the call works but `backward` through a new result raises an error:

    - `out` is given, or the call is made under `torch.func`
    - a cache was made in inference mode
    - a quantised cache or its scale requires grad
    - under `torch.compile`, any cache does not require grad

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32.
        k_cache: `[slots, kv_heads, dim]`, in q's dtype or in fp8. With a `format`, the last axis holds a row's bytes
            instead. If there is one key head, its axis may be left out. Query head h reads key head
            `h // (heads / kv_heads)`.
        v_cache: `[slots, kv_heads, v_dim]`, likewise. If it is the view `k_cache[..., :v_dim]`, as in MLA, each row is
            read only once. With a `format`, pass `k_cache` again.
        slots: `[queries, k]`, or `[queries, kv_heads, k]` to choose for each key head; int32 or int64. A slot that is
            negative or past the end is padding. A slot that is listed twice counts twice.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        sinks: `[heads]` float logits, as in `attention`.
        paged: whether every cache starts with the axes `[pages, page_size]` instead of `[slots]`.
        format: the row format of a quantised MLA cache, as `kv_copy.scatter_mla_fp8` writes it. It is `"v32"` (the
            default for 656-byte rows), `"v32_no_rope"`, `"v4"`, `"v41"`, `"v41_split"`, `"v41_fp4"` or
            `"v41_fp4_split"`. q must then be bfloat16 with a dim of 512, or 576 to read the rope values of `"v32"` too.
            `v_dim` is 512.
        k_scale: what to multiply an fp8 `k_cache` by, which such a cache requires. A positive float, or a float tensor
            `[1]` or `[kv_heads]`.
        v_scale: the same for an fp8 `v_cache`. A positive float, or a float tensor `[1]` or `[kv_heads]`.
        cache_dtype: the fp8 dtype that the bytes of a uint8 `k_cache` and `v_cache` stand for.
        counts: `[queries]`, int32 or int64. Query n uses only its first `counts[n]` slots, and the rest are padding.
        extra_cache: `[extra_cache_slots, kv_heads, dim]`, a second cache whose chosen keys join the same softmax, as
            DeepSeek-V4's compressed keys join its sliding window. It is in q's dtype or in `extra_format`. The first
            `v_dim` elements of each key are its value.
        extra_slots: `[queries, extra_k]` or `[queries, kv_heads, extra_k]`, like `slots` but for `extra_cache`.
        extra_counts: `[queries]`, like `counts` but for `extra_slots`.
        extra_format: like `format`, but for `extra_cache`.
        batch_invariant: whether to give a query the same bits whatever else is in the batch. This turns off split-K, so
            a small batch takes several times as long.
        out: `[queries, heads, v_dim]` in q's dtype, to hold the output.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        out: `[queries, heads, v_dim]` in q's dtype. A query with nothing to attend to gives zeros.
        lse: float32 `[queries, heads]`, the natural log-sum-exp of the logits and the sink. A query with nothing to
            attend to gets its sink, or -inf if there is none. FlashMLA's `lse` leaves the sink out.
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
    """Compute `sparse_attention`, and return the probabilities of the chosen slots in place of the log-sum-exp.

    A call makes two launches and needs scratch memory. Unlike `sparse_attention`, it has no gradient.

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32.
        k_cache: `[slots, kv_heads, dim]`, in q's dtype or quantised, as in `sparse_attention`.
        v_cache: `[slots, kv_heads, v_dim]`, likewise.
        slots: `[queries, k]` or `[queries, kv_heads, k]`, int32 or int64, as in `sparse_attention`.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        sinks: `[heads]` float logits, as in `attention`.
        paged: whether every cache starts with the axes `[pages, page_size]` instead of `[slots]`.
        format: the row format of a quantised MLA cache, as in `sparse_attention`.
        k_scale: the scale of an fp8 `k_cache`, a float or a tensor `[1]` or `[kv_heads]`, as in `sparse_attention`.
        v_scale: the scale of an fp8 `v_cache`, a float or a tensor `[1]` or `[kv_heads]`, as in `sparse_attention`.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        counts: `[queries]`, int32 or int64, as in `sparse_attention`.
        extra_cache: `[extra_cache_slots, kv_heads, dim]`, a second cache, as in `sparse_attention`.
        extra_slots: `[queries, extra_k]` or `[queries, kv_heads, extra_k]`, like `slots` but for `extra_cache`.
        extra_counts: `[queries]`, like `counts` but for `extra_slots`.
        extra_format: like `format`, but for `extra_cache`.
        batch_invariant: whether to make a query's bits independent of the batch, as in `sparse_attention`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        out: `[queries, heads, v_dim]` in q's dtype. A query with nothing to attend to gives zeros.
        probs: `[queries, heads, k + extra_k]` in q's dtype, with the columns of `extra_slots` last. Padding has
            probability zero. A sink has no column, so with `sinks` each row sums to less than 1.
    """
    return sparse_attention_with_probs_op(
        q, k_cache, v_cache, slots, scale, sinks, paged, format, k_scale, v_scale, cache_dtype, counts,
        extra_cache, extra_slots, extra_counts, extra_format, batch_invariant, backend,
    )  # fmt: skip
