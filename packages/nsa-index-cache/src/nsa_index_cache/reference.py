"""The package's functions in plain PyTorch. `backend="torch"` runs these, and the kernels are tested against them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ._gather import gather_op
from ._move import move_op
from ._pages import SCALE_BYTES, allocate, page_size_of
from ._quantize import quantize_op, quantize_store_op
from ._runtime.fp8 import quantize_rows
from ._runtime.torch_functions import bits, deliver_pair, find_owners, find_pages, find_rows, real_slots
from ._scores import packed_scores_op, scores_op
from ._store import store_op

__all__ = ["allocate", "gather", "move", "packed_scores", "quantize", "quantize_store", "scores", "store"]

_CHUNK_ELEMENTS = 2**24  # how many products and key values `scores` holds at a time, unless one query has more


def _split_pages(cache: torch.Tensor, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Byte views of the keys, `[pages, page_size, head_dim]`, and the scales, `[pages, page_size, 4]`."""
    page_size = page_size_of(cache, head_dim)
    keys, scales = cache.flatten(1).split([page_size * head_dim, page_size * SCALE_BYTES], dim=1)
    return keys.unflatten(1, (page_size, head_dim)), scales.unflatten(1, (page_size, SCALE_BYTES))


def _read(
    cache: torch.Tensor, page: torch.Tensor, position: torch.Tensor, head_dim: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The key and scale at each position, given its page. A bad page gives zeros."""
    real = real_slots(page, len(cache))
    place = page[real], position[real] % page_size_of(cache, head_dim)
    keys, scales = cache.new_zeros(*page.shape, head_dim), cache.new_zeros(page.shape, dtype=torch.float32)
    if cache.dtype == torch.uint8:
        cached_keys, cached_scales = _split_pages(cache, head_dim)
        keys[real], scales[real] = cached_keys[place], cached_scales[place].flatten().view(torch.float32)
    else:
        keys[real], scales[real] = cache[place].flatten(1), 1.0
    return keys.view(dtype), scales


@store_op.reference
def store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
    *,
    head_dim: int = 128,
    skip_slot: int | None = None,
) -> None:
    """See `nsa_index_cache.store`."""
    cached_keys, cached_scales = _split_pages(cache, head_dim)
    num_pages, page_size, _ = cached_keys.shape
    slots = slots.long()
    real = real_slots(slots, num_pages * page_size, skip_slot)
    page, offset = slots[real] // page_size, slots[real] % page_size
    if keys is not None:
        cached_keys[page, offset] = bits(keys)[real]
    if scales is not None:
        cached_scales[page, offset] = scales.flatten()[real].view(torch.uint8).view(-1, SCALE_BYTES)


@gather_op.reference
def gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    num_tokens: int,
    *,
    cu_seqlens: torch.Tensor | None = None,
    head_dim: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    fill: bool = True,
    out: Any = None,
) -> Any:
    """See `nsa_index_cache.gather`."""
    if cu_seqlens is None:
        page_table, cu_seqlens = page_table[None], torch.tensor([0, num_tokens], device=cache.device)
    request, position = find_owners(cu_seqlens, num_tokens)
    page = find_pages(page_table, request, position, page_size_of(cache, head_dim))
    results = _read(cache, page, position, head_dim, dtype)
    if fill or out is None:
        return deliver_pair(results, out)
    for result, part in zip(results, out, strict=True):
        if part is not None:
            bits(part)[request >= 0] = bits(result)[request >= 0]
    return out


@move_op.reference
def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    head_dim: int = 128,
    disjoint: bool = False,
) -> None:
    """See `nsa_index_cache.move`."""
    src, moved = src_slots.long(), []
    for cache in caches:  # all are read first, because layers may share a cache
        page = src // page_size_of(cache, head_dim)
        dst = torch.where(real_slots(page, len(cache)), dst_slots, -1)
        moved.append((cache, dst, *_read(cache, page, src, head_dim, torch.float8_e4m3fn)))
    for cache, dst, keys, scales in moved:
        store(cache, dst, keys, scales, head_dim=head_dim)


@quantize_op.reference
def quantize(x: torch.Tensor, *, ue8m0: bool = False, dtype: torch.dtype = torch.float8_e4m3fn, out: Any = None) -> Any:
    """See `nsa_index_cache.quantize`."""
    return deliver_pair(quantize_rows(x.contiguous(), ue8m0, dtype), out)


@quantize_store_op.reference
def quantize_store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor,
    *,
    ue8m0: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    skip_slot: int | None = None,
) -> None:
    """See `nsa_index_cache.quantize_store`."""
    store(cache, slots, *quantize(keys, ue8m0=ue8m0, dtype=dtype), head_dim=keys.shape[1], skip_slot=skip_slot)


def _chunks_of_like_length(lengths: torch.Tensor, per_position: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Some queries at a time, and the longest of their lengths. The shortest is more than half of it."""
    lengths, queries = lengths.sort(descending=True, stable=True)
    while len(queries) and (width := int(lengths[0])):
        count = min(int((lengths > width // 2).sum()), max(_CHUNK_ELEMENTS // (width * per_position), 1))
        yield queries[:count], width
        lengths, queries = lengths[count:], queries[count:]


def _score(
    read: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Tensor]],
    q: torch.Tensor,
    weights: torch.Tensor,
    first_columns: torch.Tensor,
    lengths: torch.Tensor,
    fill: bool,
    out: torch.Tensor,
) -> torch.Tensor:
    """`read(queries, positions)` gives each of those queries' keys, their scales, and which are not padding."""
    if fill:
        out.fill_(-torch.inf)
    for chunk, width in _chunks_of_like_length(lengths.clamp(0, out.shape[1]), q.shape[1] + q.shape[2]):
        position = torch.arange(width, device=out.device)
        keys, scales, real = read(chunk, position)
        products = (bits(q)[chunk].view(q.dtype).float() @ keys.float().mT).relu()
        scored = torch.where(real, (weights[chunk, :, None] * products).sum(1) * scales, -torch.inf)
        member, seen = (position < lengths[chunk, None]).nonzero(as_tuple=True)
        out[chunk[member], first_columns[chunk[member]] + seen] = scored[member, seen]
    return out


@scores_op.reference
def scores(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    queries_per_row: int = 1,
    max_len: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `nsa_index_cache.scores`."""
    (queries, _, head_dim), page_size = q.shape, page_size_of(cache, q.shape[2])
    row = find_rows(queries, cu_seqlens, rows, cache.device) // queries_per_row

    def read(chunk: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        page = find_pages(page_table, row[chunk, None], position, page_size)
        return *_read(cache, page, position.expand_as(page), head_dim, q.dtype), real_slots(page, len(cache))

    if out is None:
        out = weights.new_empty(queries, page_table.shape[1] * page_size if max_len is None else max_len)
    weights = weights if q_scales is None else weights * q_scales
    return _score(read, q, weights, torch.zeros_like(row), lengths.long(), fill, out)


@packed_scores_op.reference
def packed_scores(
    keys: torch.Tensor,
    scales: torch.Tensor | None,
    q: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    max_len: int | None = None,
    fill: bool = True,
    relative: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `nsa_index_cache.packed_scores`."""
    starts, ends = starts.long(), ends.long()

    def read(chunk: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        token = starts[chunk, None] + position
        real = (starts[chunk, None] >= 0) & real_slots(token, len(keys))
        read_keys, read_scales = bits(keys).new_zeros(*token.shape, keys.shape[1]), weights.new_ones(token.shape)
        read_keys[real] = bits(keys)[token[real]]
        if scales is not None:
            read_scales[real] = scales[token[real]].flatten()
        return read_keys.view(keys.dtype), read_scales, real

    if out is None:
        out = weights.new_empty(len(q), len(keys) if max_len is None else max_len)
    if relative:
        first_columns, lengths = torch.zeros_like(starts), ends.maximum(starts) - starts
    else:
        first_columns = starts.clamp(0, out.shape[1])
        lengths = ends.clamp(0, out.shape[1]) - first_columns
    weights = weights if q_scales is None else weights * q_scales
    return _score(read, q, weights, first_columns, lengths, fill, out)
