"""Attention to the slots of a cache that each query has selected."""

import torch

from ._checks import check_per_head
from ._runtime.backend import Backend
from ._runtime.checks import check_bool, check_float
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache
from ._runtime.plan import Result
from ._runtime.scales import Scale
from ._sparse_sources import Selected, Source, check_sources

FOR_GRADIENT = "train with triton_attn_unfused.attention, and a mask that is True at the selected positions"


def check_options(
    q: torch.Tensor, sources: tuple[Source, ...], scale: float | None, sinks: torch.Tensor | None, batch_invariant: bool
) -> tuple[Result, Result]:
    """Return the output and the log-sum-exp."""
    queries, heads, _ = q.shape
    check_float("scale", scale)
    check_per_head("sinks", sinks, heads, q.device)
    check_bool("batch_invariant", batch_invariant)
    out = Result("out", (queries, heads, sources[0].values.dim), q.dtype)
    return out, Result("lse", (queries, heads), torch.float32)


@operation(outs=1, for_gradient=FOR_GRADIENT)
def sparse_attention_op(
    q: Batched, k_cache: Cache, v_cache: Cache, slots: Selected, scale: float | None, sinks: torch.Tensor | None,
    paged: bool, format: str | None, k_scale: Scale, v_scale: Scale, cache_dtype: torch.dtype | None,
    counts: Batched | None, extra_cache: Cache | None, extra_slots: Selected | None, extra_counts: Batched | None,
    extra_format: str | None, batch_invariant: bool,
) -> tuple[Result, Result]:  # fmt: skip
    extra = extra_cache, extra_slots, extra_counts, extra_format
    sources = check_sources(q, k_cache, v_cache, slots, paged, format, k_scale, v_scale, cache_dtype, counts, *extra)
    return check_options(q, sources, scale, sinks, batch_invariant)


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
    It has no gradient: `backward` through a new result raises.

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
        out: where to put the output.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return sparse_attention_op(
        q, k_cache, v_cache, slots, scale, sinks, paged, format, k_scale, v_scale, cache_dtype, counts,
        extra_cache, extra_slots, extra_counts, extra_format, batch_invariant, out, backend,
    )  # fmt: skip


@operation(outs=0, for_gradient=FOR_GRADIENT)
def sparse_attention_with_probs_op(
    q: Batched, k_cache: Cache, v_cache: Cache, slots: Selected, scale: float | None, sinks: torch.Tensor | None,
    paged: bool, format: str | None, k_scale: Scale, v_scale: Scale, cache_dtype: torch.dtype | None,
    counts: Batched | None, extra_cache: Cache | None, extra_slots: Selected | None, extra_counts: Batched | None,
    extra_format: str | None, batch_invariant: bool,
) -> tuple[Result, Result]:  # fmt: skip
    extra = extra_cache, extra_slots, extra_counts, extra_format
    sources = check_sources(q, k_cache, v_cache, slots, paged, format, k_scale, v_scale, cache_dtype, counts, *extra)
    out, lse = check_options(q, sources, scale, sinks, batch_invariant)
    return out, Result("probs", (*lse.shape, sum(source.slots.shape[-1] for source in sources)), q.dtype)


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
    one a row sums to less than 1.
    """
    return sparse_attention_with_probs_op(
        q, k_cache, v_cache, slots, scale, sinks, paged, format, k_scale, v_scale, cache_dtype, counts,
        extra_cache, extra_slots, extra_counts, extra_format, batch_invariant, backend,
    )  # fmt: skip
