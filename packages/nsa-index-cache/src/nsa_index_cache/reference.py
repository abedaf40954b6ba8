"""Each operation in plain PyTorch. This is the `torch` back end."""

from typing import Any

import torch

from ._checks import check_gather, check_quantize, check_quantize_store, check_store
from ._layout import SCALE_BYTES, allocate, page_size_of
from ._runtime.checks import check_out
from ._runtime.fp8 import quantize_rows
from ._runtime.torch_functions import bits, deliver_pair, find_owners, find_pages, real_slots

__all__ = ["allocate", "gather", "quantize", "quantize_store", "store"]


def _split_pages(cache: torch.Tensor, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Byte views of the keys, `[pages, page_size, head_dim]`, and the scales, `[pages, page_size, 4]`."""
    page_size = page_size_of(cache, head_dim)
    keys, scales = cache.flatten(1).split([page_size * head_dim, page_size * SCALE_BYTES], dim=1)
    return keys.unflatten(1, (page_size, head_dim)), scales.unflatten(1, (page_size, SCALE_BYTES))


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
    cached_keys, cached_scales = _split_pages(cache, head_dim)
    num_pages, page_size, _ = cached_keys.shape
    if cu_seqlens is None:
        page_table, cu_seqlens = page_table[None], torch.tensor([0, num_tokens], device=cache.device)
    request, position = find_owners(cu_seqlens, num_tokens)
    page = find_pages(page_table, request, position, page_size)
    real = (page >= 0) & (page < num_pages)

    keys, scales = cache.new_zeros(num_tokens, head_dim), cache.new_zeros(num_tokens * SCALE_BYTES)
    keys[real] = cached_keys[page[real], position[real] % page_size]
    scales.view(num_tokens, SCALE_BYTES)[real] = cached_scales[page[real], position[real] % page_size]
    return deliver_pair((keys.view(dtype), scales.view(torch.float32)), out)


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
