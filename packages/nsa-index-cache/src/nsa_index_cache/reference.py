"""Each operation in plain PyTorch. This is the `torch` back end."""

from typing import Any

import torch

from ._checks import check_gather, check_quantize, check_quantize_store, check_scores, check_store
from ._layout import SCALE_BYTES, allocate, page_size_of
from ._runtime.checks import check_out
from ._runtime.fp8 import quantize_rows
from ._runtime.torch_functions import bits, deliver_pair, find_owners, find_pages, find_rows, float32_matmul, real_slots

__all__ = ["allocate", "gather", "quantize", "quantize_store", "scores", "store"]

_CHUNK_ELEMENTS = 2**26  # how many products and key values `scores` holds at a time


def _split_pages(cache: torch.Tensor, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Byte views of the keys, `[pages, page_size, head_dim]`, and the scales, `[pages, page_size, 4]`."""
    page_size = page_size_of(cache, head_dim)
    keys, scales = cache.flatten(1).split([page_size * head_dim, page_size * SCALE_BYTES], dim=1)
    return keys.unflatten(1, (page_size, head_dim)), scales.unflatten(1, (page_size, SCALE_BYTES))


def _read(
    cache: torch.Tensor, page: torch.Tensor, position: torch.Tensor, head_dim: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The key and scale at each position, given its page. A bad page gives zeros."""
    cached_keys, cached_scales = _split_pages(cache, head_dim)
    real = real_slots(page, len(cache))
    place = page[real], position[real] % cached_keys.shape[1]
    keys, scales = cache.new_zeros(*page.shape, head_dim), cache.new_zeros(page.shape, dtype=torch.float32)
    keys[real], scales[real] = cached_keys[place], cached_scales[place].flatten().view(torch.float32)
    return keys.view(dtype), scales


@torch.no_grad()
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
    check_store(cache, slots, keys, scales, head_dim, skip_slot)
    cached_keys, cached_scales = _split_pages(cache, head_dim)
    num_pages, page_size, _ = cached_keys.shape
    slots = slots.long()
    real = real_slots(slots, num_pages * page_size, skip_slot)
    page, offset = slots[real] // page_size, slots[real] % page_size
    if keys is not None:
        cached_keys[page, offset] = bits(keys)[real]
    if scales is not None:
        cached_scales[page, offset] = scales.flatten()[real].view(torch.uint8).view(-1, SCALE_BYTES)


@torch.no_grad()
def gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    num_tokens: int,
    *,
    cu_seqlens: torch.Tensor | None = None,
    head_dim: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    out: Any = None,
) -> Any:
    """See `nsa_index_cache.gather`."""
    check_out(out, check_gather(cache, page_table, cu_seqlens, num_tokens, head_dim, dtype), cache.device)
    if cu_seqlens is None:
        page_table, cu_seqlens = page_table[None], torch.tensor([0, num_tokens], device=cache.device)
    request, position = find_owners(cu_seqlens, num_tokens)
    page = find_pages(page_table, request, position, page_size_of(cache, head_dim))
    return deliver_pair(_read(cache, page, position, head_dim, dtype), out)


@torch.no_grad()
def quantize(x: torch.Tensor, *, ue8m0: bool = False, dtype: torch.dtype = torch.float8_e4m3fn, out: Any = None) -> Any:
    """See `nsa_index_cache.quantize`."""
    check_out(out, check_quantize(x, ue8m0, dtype), x.device)
    return deliver_pair(quantize_rows(x.contiguous(), ue8m0, dtype), out)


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
    check_quantize_store(cache, slots, keys, ue8m0, dtype, skip_slot)
    store(cache, slots, *quantize(keys, ue8m0=ue8m0, dtype=dtype), head_dim=keys.shape[1], skip_slot=skip_slot)


@torch.no_grad()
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
    max_len: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `nsa_index_cache.scores`."""
    results = check_scores(cache, page_table, q, weights, lengths, q_scales, cu_seqlens, rows, max_len, fill)
    check_out(out, results, cache.device)
    out = results[0].allocate(cache.device) if out is None else out
    (queries, heads, head_dim), width = q.shape, out.shape[1]
    row, position = find_rows(queries, cu_seqlens, rows, cache.device), torch.arange(width, device=cache.device)
    weights = weights if q_scales is None else weights * q_scales

    step = max(_CHUNK_ELEMENTS // max(width * (heads + head_dim), 1), 1)
    for chunk in (slice(first, first + step) for first in range(0, queries, step)):
        page = find_pages(page_table, row[chunk, None], position, page_size_of(cache, head_dim))
        keys, scales = _read(cache, page, position.expand_as(page), head_dim, q.dtype)
        products = float32_matmul(q[chunk], keys.mT).relu()
        scored = (weights[chunk, :, None] * products).sum(1) * scales
        seen = position < lengths[chunk, None]
        scored = torch.where(real_slots(page, len(cache)), scored, -torch.inf)
        out[chunk] = torch.where(seen, scored, -torch.inf if fill else out[chunk])
    return out
