"""Each operation in plain, differentiable PyTorch. This is the `torch` back end."""

from contextlib import nullcontext

import torch

from ._checks import check_attention, check_scores, check_softmax, check_weighted_sum, scale_or_default
from ._runtime.checks import check_out

__all__ = ["attention", "scores", "softmax", "weighted_sum"]

_CHUNK_SCORES = 2**26  # how many scores `attention` holds at a time


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`[batch, heads, rows, n] @ [batch, kv_heads, n, columns]` in float32, without repeating the key heads."""
    batch, heads, rows, inner = left.shape
    kv_heads, columns = right.shape[1], right.shape[3]
    grouped = left.float().reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    with nullcontext() if left.is_meta else torch.autocast(left.device.type, enabled=False):
        return (grouped @ right.float()).view(batch, heads, rows, columns)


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

    step = max(_CHUNK_SCORES // max(batch * heads * k_len, 1), 1)
    for first in range(0, q_len, step):
        chunk = slice(first, first + step)
        distance = _distances(range(q_len)[chunk], q_len, k_len, q.device)
        logits = scores(q[:, chunk].float(), k, scale=scale)
        if alibi is not None:
            logits = logits - alibi.float()[:, None, None] * distance.abs()
        probs = _probabilities(logits, None if mask is None else mask[:, :, chunk], distance < 0 if causal else None)
        out[:, chunk] = weighted_sum(probs, v)
    return out
