"""The operations behind `sparse_attention` and `sparse_attention_with_probs`."""

import torch

from ._checks import check_per_head
from ._runtime.checks import check_bool, check_float
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache
from ._runtime.plan import Result
from ._runtime.scales import Scale
from ._sparse_sources import Selected, Source, check_sources

FOR_GRADIENT = (
    "call triton_attn_unfused.sparse_attention, not its reference, outside torch.func, with no out=, no quantised "
    "cache or scale that requires grad, and no cache from inference mode. Under torch.compile, every cache must "
    "require grad"
)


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


@operation(outs=0, for_gradient=FOR_GRADIENT)
def sparse_gradients_op(
    out_grad: Batched, lse_grad: Batched, output: Batched, lse: Batched, for_k: bool, for_v: bool, for_extra: bool,
    q: Batched, k_cache: Cache, v_cache: Cache, slots: Selected, scale: float | None, sinks: torch.Tensor | None,
    paged: bool, format: str | None, k_scale: Scale, v_scale: Scale, cache_dtype: torch.dtype | None,
    counts: Batched | None, extra_cache: Cache | None, extra_slots: Selected | None, extra_counts: Batched | None,
    extra_format: str | None, batch_invariant: bool,
) -> tuple[Result, Result, Result, Result, Result]:  # fmt: skip
    """In float32: those of q and of each cache, and each query's term of its sink's. An unwanted one is empty."""

    def gradient(name: str, of: torch.Tensor | None, wanted: bool = True) -> Result:
        return Result(name, tuple(of.shape) if wanted and of is not None else (0,), torch.float32)

    for_caches = gradient("k_grad", k_cache, for_k), gradient("v_grad", v_cache, for_v)
    sink_terms = gradient("sink_terms", lse, sinks is not None)
    return gradient("q_grad", q), *for_caches, gradient("extra_grad", extra_cache, for_extra), sink_terms
