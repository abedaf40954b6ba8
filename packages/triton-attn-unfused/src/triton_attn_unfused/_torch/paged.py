"""Attention to whole contexts in plain PyTorch, with no checks, for its references to share."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from .._checks import MAX_LENGTH
from .._paged import PagedCall
from .._paged_requests import Requests
from .._runtime.torch_functions import find_pages, slot_index
from .formulas import (
    biased,
    cached_vectors,
    distances,
    masked,
    scaled_products,
    softmax_with_sinks,
    weighted_values,
    with_sink_column,
)

_CHUNK_ELEMENTS = 2**22  # how many logits are held at a time


class Chunk(NamedTuple):
    """Some of a request's queries, and the keys that they can see."""

    request: int
    queries: slice  # of the packed rows
    positions: slice
    slots: torch.Tensor  # [1, 1, keys], with -1 for padding
    logits: torch.Tensor  # [1, heads, queries, keys]


def _query_spans(requests: Requests, queries: int) -> Iterator[tuple[int, int, int]]:
    """Each request that has queries, with its first packed row and the one past its last."""
    each, owned = requests.queries_each, 0
    given = requests.cu_seqlens
    totals = [request * each for request in range(requests.num_requests + 1)] if given is None else given.tolist()
    for request, (start, end) in enumerate(pairwise(totals)):
        owned = max(owned, start) if start <= queries else owned
        if start == owned < end <= queries:
            yield request, start, end


def _slots_of(cache: torch.Tensor, requests: Requests, request: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The slot at each index along a request's row, or -1."""
    pages, page_size = cache.shape[0], max(cache.shape[1], 1)
    table = torch.arange(pages, device=index.device)[:, None] if requests.page_table is None else requests.page_table
    page = find_pages(table, request, index, page_size)
    return torch.where((page >= 0) & (page < pages), page * page_size + index % page_size, -1)


def paged_chunks(call: PagedCall) -> Iterator[Chunk]:
    q, requests, capacity = call.q, call.requests, call.requests.capacity(call.keys)
    starts, ends = (
        [0] * requests.num_requests if requests.starts is None else requests.starts.tolist(),
        requests.ends.tolist(),
    )
    for request, first_query, end_query in _query_spans(requests, len(q)) if q.shape[1] else ():
        shift, end = starts[request], min(max(ends[request], -MAX_LENGTH) + requests.appended, MAX_LENGTH)
        stored = min(end, capacity) - shift if shift >= 0 else 0
        seen = stored if call.window is None else min(stored, call.window + 128)
        step = 1 if call.batch_invariant else min(max(_CHUNK_ELEMENTS // max(q.shape[1] * seen, 1), 16), 128)
        for first in range(first_query, end_query, step):
            queries = slice(first, min(first + step, end_query))
            count, position = queries.stop - first, end - shift - (end_query - first)
            low = 0 if call.window is None else max(position + call.lookahead - call.window + 1, 0)
            high = min(position + call.lookahead + count, stored) if call.causal else stored
            if low >= high:
                continue
            index = torch.arange(low + shift, high + shift, device=q.device)[None, None]
            slots = _slots_of(call.keys.cache, requests, torch.tensor(request, device=q.device), index)
            distance = distances(count, high - low, position - low, q.device)
            products = scaled_products(q[None, queries], cached_vectors(call.keys, slots), call.scale)
            alibi = call.alibi[request] if call.alibi is not None and call.alibi.ndim == 2 else call.alibi
            logits = biased(products, distance, alibi, call.softcap)
            logits = masked(logits, slots >= 0, distance + call.lookahead if call.causal else None, call.window)
            yield Chunk(request, queries, slice(low, high), slots, logits)


def attend_to_contexts(call: PagedCall, out: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    assert call.values is not None
    q, (result, _) = call.q, call.results()
    out = q.new_zeros(result.shape) if out is None else out.zero_()
    nothing = q.new_zeros(1, q.shape[1], len(q), 0, dtype=torch.float32)
    lse = with_sink_column(nothing, call.sinks).logsumexp(-1)[0].T.contiguous()
    for chunk in paged_chunks(call):
        probs = softmax_with_sinks(chunk.logits, call.sinks)
        out[chunk.queries] = weighted_values(probs, cached_vectors(call.values, chunk.slots))[0]
        lse[chunk.queries] = with_sink_column(chunk.logits, call.sinks).logsumexp(-1)[0].T
    return out, lse.masked_fill_(lse == -torch.inf, call.empty_lse)


def append_to_contexts(call: PagedCall, k: torch.Tensor, v: torch.Tensor) -> None:
    assert call.values is not None
    request, token = (torch.arange(size, device=k.device) for size in k.shape[:2])
    index = call.requests.ends.long().clamp(-MAX_LENGTH, MAX_LENGTH)[:, None] + token
    slots = _slots_of(call.keys.cache, call.requests, request[:, None], index)
    is_written = slots >= 0
    slots = slots[is_written]
    for new, cache in ((k, call.keys.cache), (v, call.values.cache)):
        cache[slot_index(cache, slots, True)] = new[is_written].view(len(slots), *cache.shape[2:])
