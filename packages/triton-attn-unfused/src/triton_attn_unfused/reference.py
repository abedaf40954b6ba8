"""Each operation in plain PyTorch, the dense ones differentiable. This is the `torch` back end."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

import torch

from ._attention import attention_op, attention_with_probs_op, key_mass_op
from ._flash_attn import appending_call, flash_attn_appending_op, flash_attn_op, flash_call
from ._flash_mla import check_mla_sources, flash_mla_op
from ._formulas import (
    distances,
    masked,
    matrix_part,
    probabilities,
    query_chunks,
    scaled_products,
    softmax_with_sinks,
    weighted_values,
    with_sink_column,
    without_padding,
)
from ._merge import merge_op
from ._paged import paged_attention_op, paged_call, paged_key_mass_op
from ._paged_formulas import append_to_contexts, attend_to_contexts, paged_chunks
from ._runtime.scales import Scale
from ._runtime.torch_functions import deliver
from ._sparse import sparse_attention_op, sparse_attention_with_probs_op
from ._sparse_formulas import sparse_chunks
from ._sparse_sources import check_sources
from ._stages import scores_op, softmax_op, weighted_sum_op

__all__ = [
    "attention",
    "attention_with_probs",
    "key_mass",
    "merge",
    "paged_attention",
    "paged_key_mass",
    "scores",
    "softmax",
    "sparse_attention",
    "sparse_attention_with_probs",
    "weighted_sum",
]

_DENSE_CHUNK_ELEMENTS = 2**22  # how many scores are held at a time


@scores_op.differentiable_reference
def scores(
    q: torch.Tensor, k: torch.Tensor, *, scale: float | None = None, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """See `triton_attn_unfused.scores`."""
    return scaled_products(q, k, scale).to(dtype)


@softmax_op.differentiable_reference
def softmax(
    scores: torch.Tensor, *, mask: torch.Tensor | None = None, causal: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """See `triton_attn_unfused.softmax`."""
    q_len, k_len = scores.shape[2:]
    logits = masked(scores.float(), mask, distances(q_len, k_len, k_len - q_len, scores.device) if causal else None)
    return softmax_with_sinks(logits, None).to(dtype or scores.dtype).contiguous()


@weighted_sum_op.differentiable_reference
def weighted_sum(probs: torch.Tensor, v: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """See `triton_attn_unfused.weighted_sum`."""
    return weighted_values(probs, v).to(dtype or v.dtype).contiguous()


def _probability_chunks(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, causal: bool, window: int | None, **options: Any
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For a few queries at a time, the keys that they can see and their float32 probabilities."""
    (batch, q_len, heads, _), k_len, k = q.shape, k.shape[1], without_padding(k, mask).float()
    longest_step = max(q_len, 1) if window is None else window + 128
    visible = k_len if window is None else min(k_len, window + longest_step)
    step = min(max(_DENSE_CHUNK_ELEMENTS // max(batch * heads * visible, 1), 16), longest_step)
    for queries, keys in query_chunks(q_len, k_len, step, causal, window):
        mask_part = None if mask is None else matrix_part(mask, queries, keys)
        offset = queries.start - keys.start + k_len - q_len
        yield keys, probabilities(q[:, queries], k[:, keys], mask_part, causal, window=window, offset=offset, **options)


def _one_by_one(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, **options: Any
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each query's output and probabilities, from products whose shapes owe nothing to the other queries."""
    (batch, q_len, heads, _), k_len, k, v = q.shape, k.shape[1], without_padding(k, mask), without_padding(v, mask)
    mask = None if mask is None else mask.expand(batch, heads, q_len, k_len)
    for entry, query in product(range(batch), range(q_len)):
        position, one = query + k_len - q_len, slice(entry, entry + 1)
        keys = slice(0, max(position + 1, 0) if causal else k_len)
        own_q, own_k, own_v = (
            part.float().clone(memory_format=torch.contiguous_format)
            for part in (q[one, query, None], k[one, keys], v[one, keys])
        )
        own_mask = None if mask is None else mask[one, :, query, None, keys]
        probs = probabilities(own_q, own_k, own_mask, causal, offset=position, **options)
        yield weighted_values(probs, own_v).to(q.dtype), _for_all_keys(probs.to(q.dtype), keys, k_len)


def _for_all_keys(part: torch.Tensor, keys: slice, k_len: int) -> torch.Tensor:
    return torch.nn.functional.pad(part, (keys.start, k_len - keys.stop))


@attention_op.differentiable_reference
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
) -> torch.Tensor:
    """See `triton_attn_unfused.attention`."""
    options: dict[str, Any] = {"window": window, "scale": scale, "alibi": alibi, "softcap": softcap, "sinks": sinks}
    # Nothing is written in place, which `vmap` would refuse.
    if batch_invariant and q.shape[0] and q.shape[1]:
        result = torch.cat([each for each, _ in _one_by_one(q, k, v, mask, causal, **options)])
        result = result.view(*q.shape[:3], v.shape[3])
    else:
        chunks, v = _probability_chunks(q, k, mask, causal, **options), without_padding(v, mask)
        result = torch.cat([weighted_values(probs, v[:, keys]).to(q.dtype) for keys, probs in chunks], 1)
    return result.contiguous() if out is None else out.copy_(result)


@attention_with_probs_op.differentiable_reference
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
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.attention_with_probs`."""
    options: dict[str, Any] = {"window": window, "scale": scale, "alibi": alibi, "softcap": softcap, "sinks": sinks}
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    if batch_invariant and batch and q_len:
        outs, rows = zip(*_one_by_one(q, k, v, mask, causal, **options), strict=True)
        out, probs = torch.cat(outs).view(batch, q_len, heads, v.shape[3]), torch.cat(rows)
        probs = probs.view(batch, q_len, heads, k_len).transpose(1, 2)
    else:
        chunks, v = _probability_chunks(q, k, mask, causal, **options), without_padding(v, mask)
        parts = [
            (weighted_values(part, v[:, keys]), _for_all_keys(part.to(q.dtype), keys, k_len)) for keys, part in chunks
        ]
        out, probs = torch.cat([each for each, _ in parts], 1).to(q.dtype), torch.cat([each for _, each in parts], 2)
    out, probs = out.contiguous(), probs.contiguous()
    if out.requires_grad:  # the same values, with a gradient that passes through the `probs` that the caller holds
        through_probs = weighted_values(probs, v)
        out = out.detach() + (through_probs - through_probs.detach()).to(out.dtype)
    return out, probs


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
) -> torch.Tensor:
    """See `triton_attn_unfused.key_mass`."""
    chunks = _probability_chunks(q, k, mask, causal, window, scale=scale, alibi=alibi, softcap=softcap, sinks=sinks)
    return reduce(torch.add, (_for_all_keys(probs.sum(2), keys, k.shape[1]) for keys, probs in chunks))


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
