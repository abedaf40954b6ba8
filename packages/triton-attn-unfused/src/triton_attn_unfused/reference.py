"""Every function of the package in plain PyTorch. This is the `torch` back end.

The dense functions here have every derivative that PyTorch offers, at eager PyTorch's cost in time and memory. The
paged and sparse functions here, and `merge`, have no gradient.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import starmap
from typing import Any

import torch

from ._attention_ops import attention_op, attention_with_probs_op, with_dropout
from ._chunked_backward import probabilities_op
from ._dropout import dropped
from ._flash_attn import appending_call, flash_attn_appending_op, flash_attn_op, flash_call
from ._flash_mla import check_mla_sources, flash_mla_op
from ._merge import merge_op
from ._paged import paged_attention_op, paged_call, paged_key_mass_op
from ._runtime.scales import Scale
from ._runtime.torch_functions import deliver
from ._sparse_ops import sparse_attention_op, sparse_attention_with_probs_op, sparse_gradients_op
from ._sparse_sources import check_sources
from ._stages import scores_op, softmax_gradient_op, softmax_op, weighted_sum_op
from ._summaries import key_mass_op, row_stats_op
from ._torch.dense import attend, attend_with_probs, for_all_keys, logit_chunks
from ._torch.formulas import (
    dense_logits,
    logits_from_scores,
    scaled_products,
    softmax_gradient,
    softmax_with_sinks,
    weighted_values,
    with_sink_column,
)
from ._torch.paged import append_to_contexts, attend_to_contexts, paged_chunks
from ._torch.sparse import sparse_chunks, sparse_gradients

__all__ = [
    "attention",
    "attention_with_probs",
    "key_mass",
    "merge",
    "paged_attention",
    "paged_key_mass",
    "row_stats",
    "scores",
    "softmax",
    "sparse_attention",
    "sparse_attention_with_probs",
    "weighted_sum",
]


@scores_op.differentiable_reference
def scores(
    q: torch.Tensor, k: torch.Tensor, *, scale: float | None = None, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """See `triton_attn_unfused.scores`."""
    return scaled_products(q, k, scale).to(dtype)


@softmax_op.differentiable_reference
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
) -> torch.Tensor:
    """See `triton_attn_unfused.softmax`."""
    logits = logits_from_scores(scores.float(), mask, causal, window, alibi, softcap, scores.shape[3] - scores.shape[2])
    return softmax_with_sinks(logits, sinks).to(dtype or scores.dtype).contiguous()


softmax_gradient_op.reference(softmax_gradient)


@weighted_sum_op.differentiable_reference
def weighted_sum(probs: torch.Tensor, v: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """See `triton_attn_unfused.weighted_sum`."""
    return weighted_values(probs, v).to(dtype or v.dtype).contiguous()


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
) -> torch.Tensor:
    """See `triton_attn_unfused.attention`."""
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    return _attention(*with_dropout(inputs, dropout, out), out)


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
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.attention_with_probs`."""
    inputs = q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant
    return _attention_with_probs(*with_dropout(inputs, dropout))


_attention: Callable[..., torch.Tensor] = attention_op.differentiable_reference(attend)
_attention_with_probs = attention_with_probs_op.differentiable_reference(attend_with_probs)


@probabilities_op.reference
def _probabilities(
    sinks: torch.Tensor | None, dropout: float | None, seeds: torch.Tensor | None, **logit_arguments: Any
) -> torch.Tensor:
    return dropped(softmax_with_sinks(dense_logits(**logit_arguments), sinks), dropout, seeds)


@key_mass_op.differentiable_reference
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
    query_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `triton_attn_unfused.key_mass`."""

    def mass(queries: slice, keys: slice, logits: torch.Tensor) -> torch.Tensor:
        if query_weights is None:
            return for_all_keys(softmax_with_sinks(logits, sinks).sum(2), keys, k.shape[1])
        weights = query_weights[:, None, queries, None].float()
        probs = softmax_with_sinks(logits.masked_fill((weights == 0) & ~logits.isfinite(), -torch.inf), sinks)
        return for_all_keys((probs * weights).sum(2), keys, k.shape[1])

    return reduce(torch.add, starmap(mass, logit_chunks(q, k, mask, causal, scale, window, alibi, softcap)))


@row_stats_op.differentiable_reference
def row_stats(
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
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.row_stats`."""
    parts = []
    for _, _, logits in logit_chunks(q, k, mask, causal, scale, window, alibi, softcap):
        probs = softmax_with_sinks(logits, sinks)
        entropy = -(probs * probs.masked_fill(probs == 0, 1).log()).sum(3)
        max_logit = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).amax(3)
        max_logit = max_logit.masked_fill(max_logit == torch.inf, torch.nan)  # as its probabilities are
        lse = with_sink_column(logits, sinks).logsumexp(3).masked_fill(max_logit.isnan(), torch.nan)
        parts.append((lse, entropy, max_logit))
    lse, entropy, max_logit = (torch.cat(each, 2).contiguous() for each in zip(*parts, strict=True))
    return lse, entropy, max_logit


@paged_attention_op.reference
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    context_lens: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.paged_attention`."""
    call = paged_call(
        q, k_cache, page_table, context_lens, cu_seqlens, format, k_scale, cache_dtype, (v_cache, v_scale),
        causal=causal, scale=scale, window=window, alibi=alibi, softcap=softcap, sinks=sinks,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    return attend_to_contexts(call, out)


@paged_key_mass_op.reference
def paged_key_mass(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    page_table: torch.Tensor,
    context_lens: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    format: str | None = None,
    k_scale: Scale = None,
    cache_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """See `triton_attn_unfused.paged_key_mass`."""
    call = paged_call(
        q, k_cache, page_table, context_lens, cu_seqlens, format, k_scale, cache_dtype,
        causal=causal, scale=scale, window=window, alibi=alibi, softcap=softcap, sinks=sinks,
    )  # fmt: skip
    mass = q.new_zeros(len(context_lens), q.shape[1], call.requests.capacity(call.keys), dtype=torch.float32)
    for chunk in paged_chunks(call):
        mass[chunk.request, :, chunk.positions] += softmax_with_sinks(chunk.logits, sinks)[0].sum(1)
    return mass


@sparse_attention_op.reference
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_dtype: torch.dtype | None = None,
    counts: torch.Tensor | None = None,
    extra_cache: torch.Tensor | None = None,
    extra_slots: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    extra_format: str | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.sparse_attention`."""
    extra = extra_cache, extra_slots, extra_counts, extra_format
    sources = check_sources(q, k_cache, v_cache, slots, paged, format, k_scale, v_scale, cache_dtype, counts, *extra)
    out = q.new_empty(*q.shape[:2], sources[0].values.dim) if out is None else out
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    for chunk, out_part, logits, _ in sparse_chunks(q, sources, scale, sinks, batch_invariant):
        out[chunk], lse[chunk] = out_part, with_sink_column(logits, sinks).logsumexp(-1)[..., 0]
    return out, lse


@sparse_attention_with_probs_op.reference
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_dtype: torch.dtype | None = None,
    counts: torch.Tensor | None = None,
    extra_cache: torch.Tensor | None = None,
    extra_slots: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    extra_format: str | None = None,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.sparse_attention_with_probs`."""
    extra = extra_cache, extra_slots, extra_counts, extra_format
    sources = check_sources(q, k_cache, v_cache, slots, paged, format, k_scale, v_scale, cache_dtype, counts, *extra)
    out = q.new_empty(*q.shape[:2], sources[0].values.dim)
    probs = q.new_empty(*q.shape[:2], sum(source.slots.shape[-1] for source in sources))
    for chunk, out_part, _, probs_part in sparse_chunks(q, sources, scale, sinks, batch_invariant):
        out[chunk], probs[chunk] = out_part, probs_part[:, :, 0]
    return out, probs


sparse_gradients_op.reference(sparse_gradients)


@flash_mla_op.reference
def _flash_mla(
    q: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
    base_2: bool,
    out: torch.Tensor | None = None,
    **source_arguments: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    sources, unit = check_mla_sources(q, **source_arguments), 1 / math.log(2) if base_2 else 1
    out = q.new_empty(*q.shape[:2], sources[0].values.dim) if out is None else out
    max_logits, lse = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    for chunk, out_part, logits, _ in sparse_chunks(q, sources, scale, sinks, batch_invariant):
        logits = torch.nn.functional.pad(logits[:, :, 0], (0, 1), value=-torch.inf)
        out[chunk], max_logits[chunk], lse[chunk] = out_part, logits.amax(-1) * unit, logits.logsumexp(-1) * unit
    return out, max_logits, lse.masked_fill_(lse == -torch.inf, torch.inf)


@flash_attn_op.reference
def _flash_attn(out: torch.Tensor | None = None, **arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return attend_to_contexts(flash_call(**arguments), out)


@flash_attn_appending_op.reference
def _flash_attn_appending(k: torch.Tensor, v: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = appending_call(k, v, **arguments)
    append_to_contexts(call, k, v)
    return attend_to_contexts(call, None)


@merge_op.reference
def merge(
    outs: torch.Tensor, lses: torch.Tensor, *, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.merge`."""
    is_empty = lses.isinf()
    lses = lses.masked_fill(is_empty, -torch.inf)
    terms = (lses.softmax(0)[..., None] * outs.float()).masked_fill(is_empty[..., None], 0)
    return deliver(terms.sum(0).to(outs.dtype).contiguous(), out), lses.logsumexp(0).contiguous()
