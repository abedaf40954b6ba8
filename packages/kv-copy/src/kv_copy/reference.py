"""Each operation in plain PyTorch. This is the `torch` back end."""

import torch

from ._checks import check_gather, check_scatter, check_scatter_kv
from ._runtime.checks import check_out
from ._runtime.torch_functions import bits, deliver, real_slots

__all__ = ["gather", "scatter", "scatter_kv"]


def _locate(
    cache: torch.Tensor, slots: torch.Tensor, paged: bool, skip_slot: int | None = None
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Which slots are real, and the index of those in the cache."""
    page_size = cache.shape[1] if paged else 1
    slots = slots.long()
    real = real_slots(slots, cache.shape[0] * page_size, skip_slot)
    kept = slots[real]
    return real, ((kept // page_size, kept % page_size) if paged else (kept,))


@torch.no_grad()
def scatter(
    cache: torch.Tensor, slots: torch.Tensor, src: torch.Tensor, *, paged: bool = False, skip_slot: int | None = None
) -> None:
    """See `kv_copy.scatter`."""
    check_scatter(cache, slots, src, paged, skip_slot)
    real, index = _locate(cache, slots, paged, skip_slot)
    bits(cache)[index] = bits(src)[: len(slots)][real]


def scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    paged: bool = False,
    skip_slot: int | None = None,
) -> None:
    """See `kv_copy.scatter_kv`."""
    check_scatter_kv(k_cache, v_cache, slots, k, v, paged, skip_slot)
    scatter(k_cache, slots, k, paged=paged, skip_slot=skip_slot)
    scatter(v_cache, slots, v, paged=paged, skip_slot=skip_slot)


@torch.no_grad()
def gather(
    cache: torch.Tensor, slots: torch.Tensor, *, paged: bool = False, out: torch.Tensor | None = None
) -> torch.Tensor:
    """See `kv_copy.gather`."""
    results = check_gather(cache, slots, paged)
    check_out(out, results, cache.device)
    real, index = _locate(cache, slots, paged)
    rows = results[0].allocate(cache.device)
    bits(rows).zero_()[real] = bits(cache)[index]
    return deliver(rows, out)
