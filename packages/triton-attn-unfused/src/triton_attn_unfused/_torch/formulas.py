"""The arithmetic of attention in plain PyTorch, with no checks, for the references to share."""

from collections.abc import Iterator
from typing import Any

import torch

from .._caches import Stored
from .._checks import MAX_SINK, MAX_SOFTCAP, scale_or_default
from .._runtime.torch_functions import read_rows
from .._runtime.torch_row_formats import decoded_rows

CHUNK_STEP = 16  # a chunk's keys start and end at multiples of this, where the kernels are fastest


def query_chunks(q_len: int, k_len: int, step: int, causal: bool, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Slices of `step` queries, each with the keys that they can see. There is always at least one."""
    for first in range(0, max(q_len, 1), step):
        position = first + k_len - q_len
        start = 0 if window is None else max(position - window + 1, 0) // CHUNK_STEP * CHUNK_STEP
        end = min((position + step + CHUNK_STEP - 1) // CHUNK_STEP * CHUNK_STEP, k_len) if causal else k_len
        yield slice(first, first + step), slice(start, max(start, end))


def matrix_part(matrix: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """A chunk's view of a tensor that broadcasts to `[batch, heads, q_len, k_len]`."""
    matrix = matrix[(None,) * (4 - matrix.ndim)]
    return matrix[:, :, queries if matrix.shape[2] > 1 else slice(None), keys if matrix.shape[3] > 1 else slice(None)]


def cached_vectors(stored: Stored, slots: torch.Tensor) -> torch.Tensor:
    """Those at `slots` `[queries, 1 or kv_heads, k]`, as `[queries, k, kv_heads, dim]` with zeros for padding."""
    cache, paged = stored.cache, stored.paged
    if stored.row is not None:
        return decoded_rows(cache, slots.mT, stored.row, paged)[..., : stored.dim]
    cache = cache if cache.ndim == 3 + paged else cache.unsqueeze(-2)
    if slots.shape[1] == 1:
        rows = read_rows(cache, slots[:, 0], paged)
    else:
        rows = torch.stack([read_rows(cache[..., head, :], slots[:, head], paged) for head in range(slots.shape[1])], 2)
    vectors = rows.view(stored.fp8 or cache.dtype)[..., : stored.dim]
    if stored.scale is None:
        return vectors
    return vectors.float() * torch.as_tensor(stored.scale, dtype=torch.float32, device=cache.device).reshape(-1, 1)


def without_padding(vectors: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Keys or values with zeros for those that a padding mask hides, since a weight of zero would not hide NaN."""
    if mask is None or any(mask.shape[axis] != 1 and mask.stride(axis) for axis in (-3, -2) if -axis <= mask.ndim):
        return vectors
    row = mask[(None,) * (4 - mask.ndim)][:, :1, :1]
    hidden = ~row if row.dtype == torch.bool else row == -torch.inf
    return vectors.masked_fill(hidden.permute(0, 3, 1, 2), 0) if row.numel() else vectors


def grouped_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`[batch, heads, rows, n] @ [batch, kv_heads, n, columns]` in float32, without repeating the key heads."""
    batch, heads, rows, inner = left.shape
    kv_heads, columns = right.shape[1], right.shape[3]
    grouped = left.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    return (grouped.float() @ right.float()).view(batch, heads, rows, columns)


def scaled_products(q: torch.Tensor, k: torch.Tensor, scale: float | None) -> torch.Tensor:
    return grouped_matmul(q.transpose(1, 2), k.permute(0, 2, 3, 1)) * scale_or_default(scale, q.shape[3])


def weighted_values(probs: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return grouped_matmul(probs, v.transpose(1, 2)).transpose(1, 2)


def distances(q_len: int, k_len: int, offset: int, device: torch.device) -> torch.Tensor:
    """`i - j` for each query and key, where the first query is at position `offset`."""
    return torch.arange(offset, offset + q_len, device=device)[:, None] - torch.arange(k_len, device=device)


def biased(
    logits: torch.Tensor, distance: torch.Tensor, alibi: torch.Tensor | None, softcap: float | None
) -> torch.Tensor:
    if softcap is not None:
        softcap = min(softcap, MAX_SOFTCAP)
        logits = softcap * torch.tanh(logits / softcap)
    return logits if alibi is None else logits - alibi.float()[:, None, None] * distance.abs()


def masked(
    logits: torch.Tensor, mask: torch.Tensor | None, distance: torch.Tensor | None, window: int | None
) -> torch.Tensor:
    """Apply the mask, and given the `distances`, hide later keys and those outside the window."""
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    if distance is not None:
        logits = logits.masked_fill(
            distance < 0 if window is None else (distance < 0) | (distance >= window), -torch.inf
        )
    return logits


def with_sink_column(logits: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    if sinks is None:
        return logits
    return torch.cat([logits, sinks.float().clamp(max=MAX_SINK)[:, None, None].expand(*logits.shape[:3], 1)], -1)


def softmax_with_sinks(logits: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    k_len, logits = logits.shape[3], with_sink_column(logits, sinks)
    nothing_to_attend = (logits == -torch.inf).all(-1, keepdim=True)
    return logits.masked_fill(nothing_to_attend, 0).softmax(-1)[..., :k_len].masked_fill(nothing_to_attend, 0)


def logits_from_scores(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, window: int | None, alibi: torch.Tensor | None,
    softcap: float | None, offset: int,
) -> torch.Tensor:  # fmt: skip
    """For queries whose first is at position `offset`."""
    distance = distances(scores.shape[2], scores.shape[3], offset, scores.device)
    return masked(biased(scores, distance, alibi, softcap), mask, distance if causal else None, window)


def dense_logits(q: torch.Tensor, k: torch.Tensor, scale: float | None, **options: Any) -> torch.Tensor:
    return logits_from_scores(scaled_products(q, k, scale), **options)


def softmax_gradient(probs: torch.Tensor, grad: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """That of the logits. A probability of zero passes none back, even an infinite one such as an entropy's."""
    probs, grad = probs.float(), grad.float().masked_fill(probs == 0, 0)
    return (probs * (grad - (probs * grad).sum(-1, keepdim=True))).to(dtype).contiguous()


def sinks_gradient(sinks: torch.Tensor, lse: torch.Tensor, probs: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """From that of the probabilities. A sink's share comes from `lse`: `1 - probs.sum()` would lose a small one."""
    mean = torch.where(probs == 0, 0, grad.float()).mul_(probs).sum(3)
    return -torch.where(mean == 0, 0, (sinks.float().clamp(max=MAX_SINK)[:, None] - lse).exp() * mean).sum((0, 2))


def through_softcap(logits_grad: torch.Tensor, scores: torch.Tensor, softcap: float) -> torch.Tensor:
    """The gradient of the scores, in place of that of the logits. A masked score may be NaN, and gets none."""
    return logits_grad.div_((scores.float() / softcap).cosh_().square_().masked_fill_(logits_grad == 0, 1))
