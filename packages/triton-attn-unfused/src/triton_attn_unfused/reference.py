"""Each operation in plain PyTorch, the dense ones differentiable. This is the `torch` back end."""

from collections.abc import Iterator

import torch

from ._checks import (
    MAX_SINK,
    check_attention,
    check_scores,
    check_softmax,
    check_sparse_attention,
    check_sparse_attention_with_probs,
    check_weighted_sum,
    scale_or_default,
)
from ._runtime import mla_row
from ._runtime.checks import check_out
from ._runtime.torch_functions import bits, float32_matmul, real_slots

__all__ = ["attention", "scores", "softmax", "sparse_attention", "sparse_attention_with_probs", "weighted_sum"]

_CHUNK_ELEMENTS = 2**26  # how many scores, or values of selected rows, are held at a time


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`[batch, heads, rows, n] @ [batch, kv_heads, n, columns]` in float32, without repeating the key heads."""
    batch, heads, rows, inner = left.shape
    kv_heads, columns = right.shape[1], right.shape[3]
    grouped = left.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    return float32_matmul(grouped, right).view(batch, heads, rows, columns)


def _distances(queries: range, q_len: int, k_len: int, device: torch.device) -> torch.Tensor:
    """`i - j` for some of the queries and every key, with the last query level with the last key."""
    position = torch.arange(queries.start, queries.stop, device=device) + k_len - q_len
    return position[:, None] - torch.arange(k_len, device=device)


def _probabilities(logits: torch.Tensor, mask: torch.Tensor | None, later: torch.Tensor | None) -> torch.Tensor:
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    if later is not None:
        logits = logits.masked_fill(later, -torch.inf)
    nothing_to_attend = (logits == -torch.inf).all(-1, keepdim=True)
    return logits.masked_fill(nothing_to_attend, 0).softmax(-1).masked_fill(nothing_to_attend, 0)


def scores(
    q: torch.Tensor, k: torch.Tensor, *, scale: float | None = None, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """See `triton_attn_unfused.scores`."""
    check_scores(q, k, scale, dtype)
    return (_matmul(q.transpose(1, 2), k.permute(0, 2, 3, 1)) * scale_or_default(scale, q.shape[3])).to(dtype)


def softmax(
    scores: torch.Tensor, *, mask: torch.Tensor | None = None, causal: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """See `triton_attn_unfused.softmax`."""
    check_softmax(scores, mask, causal, dtype)
    q_len, k_len = scores.shape[2:]
    later = _distances(range(q_len), q_len, k_len, scores.device) < 0 if causal else None
    return _probabilities(scores.float(), mask, later).to(dtype or scores.dtype).contiguous()


def weighted_sum(probs: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """See `triton_attn_unfused.weighted_sum`."""
    check_weighted_sum(probs, v)
    return _matmul(probs, v.transpose(1, 2)).transpose(1, 2).to(v.dtype).contiguous()


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    alibi: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `triton_attn_unfused.attention`."""
    results = check_attention(q, k, v, mask, alibi, causal, scale)
    check_out(out, results, q.device)
    out = results[0].allocate(q.device) if out is None else out
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    mask = None if mask is None else mask.expand(batch, heads, q_len, k_len)
    k, v = k.float(), v.float()

    step = max(_CHUNK_ELEMENTS // max(batch * heads * k_len, 1), 1)
    for first in range(0, q_len, step):
        chunk = slice(first, first + step)
        distance = _distances(range(q_len)[chunk], q_len, k_len, q.device)
        logits = scores(q[:, chunk].float(), k, scale=scale)
        if alibi is not None:
            logits = logits - alibi.float()[:, None, None] * distance.abs()
        probs = _probabilities(logits, None if mask is None else mask[:, :, chunk], distance < 0 if causal else None)
        out[:, chunk] = weighted_sum(probs, v)
    return out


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
    sinks = q.new_full(q.shape[1:2], -torch.inf) if sinks is None else sinks.float().clamp(max=MAX_SINK)
    for chunk in (slice(first, first + step) for first in range(0, len(q), step)):
        selected = slots[chunk].long()
        real = real_slots(selected, len(k_cache))
        keys, values = (_selected_rows(cache, selected, real) for cache in (k_cache, v_cache))
        logits = scores(q[chunk, None], keys, scale=scale).masked_fill(~real[:, None, None], -torch.inf)
        logits = torch.cat([logits, sinks.float()[:, None, None].expand(len(logits), -1, 1, 1)], -1)
        probs = _probabilities(logits, None, None)[..., :-1]
        yield chunk, weighted_sum(probs, values[..., :v_dim])[:, 0], logits.logsumexp(-1)[..., 0], probs[:, :, 0]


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
