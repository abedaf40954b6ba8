"""Sparse attention in plain PyTorch, with no checks, for its references to share."""

from collections.abc import Iterator

import torch

from ._formulas import cached_vectors, scaled_products, softmax_with_sinks, weighted_values
from ._runtime.torch_functions import real_slots
from ._sparse_sources import Source

_CHUNK_ELEMENTS = 2**26  # how many values of selected rows are held at a time


def _counted_slots(source: Source) -> torch.Tensor:
    """int64 `[queries, 1 or kv_heads, k]`, with -1 for all padding."""
    slots, cache = source.slots.long(), source.keys.cache
    slots = slots[:, None] if slots.ndim == 2 else slots
    real = real_slots(slots, cache.shape[: 1 + source.keys.paged].numel())
    if source.counts is not None:
        counts = source.counts[torch.arange(len(slots), device=slots.device) // (source.queries_per_count or 1)]
        real = real & (torch.arange(slots.shape[2], device=slots.device) < counts[:, None, None])
    return torch.where(real, slots, -1)


def sparse_chunks(
    q: torch.Tensor, sources: tuple[Source, ...], scale: float | None, sinks: torch.Tensor | None, one_by_one: bool
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few queries at a time, with their output, and their logits and probabilities `[queries, heads, 1, k]`."""
    heads, keys, values = q.shape[1], sources[0].keys, sources[0].values
    all_slots = [_counted_slots(source) for source in sources]
    per_query = sum(slots.shape[2] for slots in all_slots) * (heads + keys.kv_heads * (keys.dim + values.dim))
    step = 1 if one_by_one else max(_CHUNK_ELEMENTS // max(per_query, 1), 1)
    for chunk in (slice(first, first + step) for first in range(0, len(q) if heads else 0, step)):
        each_logits, each_values = [], []
        for source, slots in zip(sources, all_slots, strict=True):
            products = scaled_products(q[chunk, None], cached_vectors(source.keys, slots[chunk]), scale)
            is_padding = (slots[chunk] < 0).repeat_interleave(heads // slots.shape[1], 1)
            each_logits.append(products.masked_fill(is_padding[:, :, None], -torch.inf))
            each_values.append(cached_vectors(source.values, slots[chunk]).float())
        logits = torch.cat(each_logits, 3)
        probs = softmax_with_sinks(logits, sinks)
        yield chunk, weighted_values(probs, torch.cat(each_values, 1))[:, 0], logits, probs
