"""Sparse attention in plain PyTorch, with no checks, for its references to share."""

from collections.abc import Iterator
from typing import Any

import torch

from .._caches import Stored
from .._checks import scale_or_default
from .._runtime.torch_functions import in_cache
from .._sparse_sources import Source, check_sources
from .formulas import (
    cached_vectors,
    scaled_products,
    softmax_gradient,
    softmax_with_sinks,
    weighted_values,
    with_sink_column,
)

_CHUNK_ELEMENTS = 2**26  # how many values of selected rows are held at a time


def _counted_slots(source: Source) -> torch.Tensor:
    """int64 `[queries, 1 or kv_heads, k]`, with -1 for all padding."""
    slots = source.slots.long()
    slots = slots[:, None] if slots.ndim == 2 else slots
    real = in_cache(source.keys.cache, slots, source.keys.paged)
    if source.counts is not None:
        counts = source.counts[torch.arange(len(slots), device=slots.device) // (source.queries_per_count or 1)]
        real = real & (torch.arange(slots.shape[2], device=slots.device) < counts[:, None, None])
    return torch.where(real, slots, -1)


def _selections(
    q: torch.Tensor, sources: tuple[Source, ...], scale: float | None, one_by_one: bool
) -> Iterator[tuple[slice, list[torch.Tensor], torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few queries at a time, with each source's slots, and the keys, values and logits of all sources together."""
    heads, keys, values = q.shape[1], sources[0].keys, sources[0].values
    all_slots = [_counted_slots(source) for source in sources]
    per_query = sum(slots.shape[2] for slots in all_slots) * (heads + keys.kv_heads * (keys.dim + values.dim))
    step = 1 if one_by_one else max(_CHUNK_ELEMENTS // max(per_query, 1), 1)
    for chunk in (slice(first, first + step) for first in range(0, len(q) if heads else 0, step)):
        pairs = [(source, slots[chunk]) for source, slots in zip(sources, all_slots, strict=True)]
        k = torch.cat([cached_vectors(source.keys, slots).float() for source, slots in pairs], 1)
        v = torch.cat([cached_vectors(source.values, slots).float() for source, slots in pairs], 1)
        is_padding = torch.cat([(slots < 0).repeat_interleave(heads // slots.shape[1], 1) for _, slots in pairs], 2)
        logits = scaled_products(q[chunk, None], k, scale).masked_fill(is_padding[:, :, None], -torch.inf)
        yield chunk, [slots for _, slots in pairs], k, v, logits


def sparse_chunks(
    q: torch.Tensor, sources: tuple[Source, ...], scale: float | None, sinks: torch.Tensor | None, one_by_one: bool
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few queries at a time, with their output, and their logits and probabilities `[queries, heads, 1, k]`."""
    for chunk, _, _, v, logits in _selections(q, sources, scale, one_by_one):
        probs = softmax_with_sinks(logits, sinks)
        yield chunk, weighted_values(probs, v)[:, 0], logits, probs


def _add_to_cache(
    grad: torch.Tensor, stored: Stored, slots: torch.Tensor, matrix: torch.Tensor, per_head: torch.Tensor
) -> None:
    """At each slot, add its column of `matrix` `[queries, heads, k]` times `per_head`, summed over each group."""
    if grad.numel():
        by_group = [each.unflatten(1, (stored.kv_heads, -1)) for each in (matrix, per_head.float())]
        rows = by_group[0].mT @ by_group[1]  # [queries, kv_heads, k, dim]
        index = slots * stored.kv_heads + torch.arange(stored.kv_heads, device=slots.device)[:, None]
        grad.view(-1, grad.shape[-1])[:, : rows.shape[3]].index_add_(0, index[index >= 0], rows[index >= 0])


def sparse_gradients(
    out_grad: torch.Tensor, lse_grad: torch.Tensor, output: torch.Tensor, lse: torch.Tensor, for_k: bool, for_v: bool,
    for_extra: bool, q: torch.Tensor, scale: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    **source_arguments: Any,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    sources, scale = check_sources(q, **source_arguments), scale_or_default(scale, q.shape[2])
    caches = sources[0].keys.cache, sources[0].values.cache, sources[-1].keys.cache
    q_grad, k_grad, v_grad, extra_grad, sink_terms = results = tuple(
        q.new_zeros(of.shape if wanted else 0, dtype=torch.float32)
        for of, wanted in zip((q, *caches, lse), (True, for_k, for_v, for_extra, sinks is not None), strict=True)
    )
    for chunk, each_slots, k, v, logits in _selections(q, sources, scale, batch_invariant):
        probs = softmax_with_sinks(with_sink_column(logits, sinks), None)
        probs_grad = scaled_products(out_grad[chunk, None], v, 1.0)
        probs_grad = torch.nn.functional.pad(probs_grad, (0, int(sinks is not None)))  # a sink's value is zero
        grad = softmax_gradient(probs, probs_grad, torch.float32) + (
            probs * lse_grad[chunk, :, None, None]
        ).masked_fill(probs == 0, 0)
        if sinks is not None:
            sink_terms[chunk], probs, grad = grad[:, :, 0, -1], probs[..., :-1], grad[..., :-1]
        q_grad[chunk], first = weighted_values(grad, k)[:, 0] * scale, 0
        for source, slots, to_keys, to_values in zip(
            sources, each_slots, (k_grad, extra_grad), (v_grad, extra_grad), strict=False
        ):
            columns, first = slice(first, first + slots.shape[2]), first + slots.shape[2]
            _add_to_cache(to_keys, source.keys, slots, grad[:, :, 0, columns] * scale, q[chunk])
            _add_to_cache(to_values, source.values, slots, probs[:, :, 0, columns], out_grad[chunk])
    return results
