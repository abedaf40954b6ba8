"""Each operation in plain PyTorch, the dense ones differentiable. This is the `torch` back end."""

from collections.abc import Iterator
from typing import Any

import torch

from ._checks import (
    Options,
    check_attention,
    check_attention_with_probs,
    check_key_mass,
    check_scores,
    check_softmax,
    check_sparse_attention,
    check_sparse_attention_with_probs,
    check_weighted_sum,
)
from ._formulas import (
    distances,
    grouped_matmul,
    masked,
    probabilities,
    scaled_products,
    softmax_with_sinks,
    with_sink_column,
)
from ._runtime import mla_row
from ._runtime.checks import check_out
from ._runtime.torch_functions import bits, real_slots

__all__ = [
    "attention",
    "attention_with_probs",
    "key_mass",
    "scores",
    "softmax",
    "sparse_attention",
    "sparse_attention_with_probs",
    "weighted_sum",
]

_CHUNK_ELEMENTS = 2**26  # how many scores, or values of selected rows, are held at a time


def scores(
    q: torch.Tensor, k: torch.Tensor, *, scale: float | None = None, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """See `triton_attn_unfused.scores`."""
    check_scores(q, k, scale, dtype)
    return scaled_products(q, k, scale).to(dtype)


def softmax(
    scores: torch.Tensor, *, mask: torch.Tensor | None = None, causal: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """See `triton_attn_unfused.softmax`."""
    check_softmax(scores, mask, causal, dtype)
    q_len, k_len = scores.shape[2:]
    logits = masked(scores.float(), mask, distances(q_len, k_len, k_len - q_len, scores.device) if causal else None)
    return softmax_with_sinks(logits, None).to(dtype or scores.dtype).contiguous()


def weighted_sum(probs: torch.Tensor, v: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """See `triton_attn_unfused.weighted_sum`."""
    check_weighted_sum(probs, v, dtype)
    return grouped_matmul(probs, v.transpose(1, 2)).transpose(1, 2).to(dtype or v.dtype).contiguous()


def _probability_chunks(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> Iterator[tuple[slice, torch.Tensor]]:
    """A few queries at a time, with their float32 probabilities."""
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    step, k = max(_CHUNK_ELEMENTS // max(batch * heads * k_len, 1), 1), k.float()
    for first in range(0, max(q_len, 1), step):
        chunk = slice(first, first + step)
        mask_part = None if mask is None else mask.expand(batch, heads, q_len, k_len)[:, :, chunk]
        yield chunk, probabilities(q[:, chunk], k, mask_part, offset=first + k_len - q_len, **options)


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
) -> torch.Tensor:
    """See `triton_attn_unfused.attention`."""
    options = Options(mask, alibi, sinks, causal, scale, window, softcap)._asdict()
    results = check_attention(q, k, v, **options)
    check_out(out, results, q.device)
    out, v = results[0].allocate(q.device) if out is None else out, v.float()
    for chunk, probs in _probability_chunks(q, k, **options):
        out[:, chunk] = weighted_sum(probs, v)
    return out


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
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.attention_with_probs`."""
    options = Options(mask, alibi, sinks, causal, scale, window, softcap)._asdict()
    out, probs = (result.allocate(q.device) for result in check_attention_with_probs(q, k, v, **options))
    v = v.float()
    for chunk, part in _probability_chunks(q, k, **options):
        out[:, chunk], probs[:, :, chunk] = weighted_sum(part, v), part
    if out.requires_grad:  # the same values, with a gradient that passes through the `probs` that the caller holds
        through_probs = weighted_sum(probs, v)
        out = out.detach() + (through_probs - through_probs.detach()).to(out.dtype)
    return out, probs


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
    options = Options(mask, alibi, sinks, causal, scale, window, softcap)._asdict()
    mass = check_key_mass(q, k, **options)[0].allocate(q.device).zero_()
    for _, probs in _probability_chunks(q, k, **options):
        mass += probs.sum(2)
    return mass


def _selected_rows(cache: torch.Tensor, slots: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """`[queries, k, kv_heads, dim]`, with zeros for padding."""
    rows = bits(cache).new_zeros(*slots.shape, *cache.shape[1:])
    rows[real] = bits(cache)[slots[real]]
    if cache.dtype in mla_row.CACHE_DTYPES:
        return mla_row.decode_rows(rows.flatten(2))[:, :, None]
    return rows.view(cache.dtype)


def _sparse_chunks(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor | None,
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few queries at a time, with their output, log-sum-exp and probabilities. Each is a batch entry of its own."""
    per_query = slots.shape[1] * (q.shape[1] + k_cache.shape[1:].numel() + v_cache.shape[1:].numel())
    step = max(_CHUNK_ELEMENTS // max(per_query, 1), 1)
    v_dim = mla_row.LATENT_DIM if v_cache.dtype in mla_row.CACHE_DTYPES else v_cache.shape[2]
    for chunk in (slice(first, first + step) for first in range(0, len(q), step)):
        selected = slots[chunk].long()
        real = real_slots(selected, len(k_cache))
        keys, values = (_selected_rows(cache, selected, real) for cache in (k_cache, v_cache))
        logits = scores(q[chunk, None], keys, scale=scale).masked_fill(~real[:, None, None], -torch.inf)
        probs, lse = softmax_with_sinks(logits, sinks), with_sink_column(logits, sinks).logsumexp(-1)
        yield chunk, weighted_sum(probs, values[..., :v_dim])[:, 0], lse[..., 0], probs[:, :, 0]


@torch.no_grad()
def sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.sparse_attention`."""
    results = check_sparse_attention(q, k_cache, v_cache, slots, sinks, scale)
    check_out(out, results[:1], q.device)
    out, lse = results[0].allocate(q.device) if out is None else out, results[1].allocate(q.device)
    for chunk, out_part, lse_part, _ in _sparse_chunks(q, k_cache, v_cache, slots, scale, sinks):
        out[chunk], lse[chunk] = out_part, lse_part
    return out, lse


@torch.no_grad()
def sparse_attention_with_probs(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `triton_attn_unfused.sparse_attention_with_probs`."""
    results = check_sparse_attention_with_probs(q, k_cache, v_cache, slots, sinks, scale)
    out, probs = (result.allocate(q.device) for result in results)
    for chunk, out_part, _, probs_part in _sparse_chunks(q, k_cache, v_cache, slots, scale, sinks):
        out[chunk], probs[chunk] = out_part, probs_part
    return out, probs
