"""Each operation in plain PyTorch. This is the `torch` back end."""

from collections.abc import Sequence

import torch

from ._bad_slots import first_bad_slot, refuse_slot
from ._checks import (
    check_gather,
    check_gather_mla_fp8,
    check_move,
    check_scatter,
    check_scatter_kv,
    check_scatter_mla,
    check_scatter_mla_fp8,
)
from ._runtime.checks import check_out
from ._runtime.fp8 import quantize_rows, to_fp8
from ._runtime.mla_row import GROUP_DIM, GROUPS, decode_rows
from ._runtime.torch_functions import bits, deliver, real_slots
from ._scales import Scale

__all__ = [
    "check_slots",
    "gather",
    "gather_mla_fp8",
    "move",
    "scatter",
    "scatter_kv",
    "scatter_mla",
    "scatter_mla_fp8",
]


def _real(cache: torch.Tensor, slots: torch.Tensor, paged: bool, skip_slot: int | None = None) -> torch.Tensor:
    return real_slots(slots.long(), cache.shape[: 1 + paged].numel(), skip_slot)


def _index(cache: torch.Tensor, slots: torch.Tensor, paged: bool) -> tuple[torch.Tensor, ...]:
    """Where real slots lie in the cache."""
    slots = slots.long()
    return (slots // cache.shape[1], slots % cache.shape[1]) if paged else (slots,)


def _per_head(scale: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A scale that broadcasts over rows. It is never 0-D, where torch may multiply by the reciprocal instead."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(-1, 1)


@torch.no_grad()
def scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    *,
    paged: bool = False,
    scale: Scale = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
) -> None:
    """See `kv_copy.scatter`."""
    check_scatter(cache, slots, src, scale, paged, skip_slot, cache_dtype)
    if scale is not None:
        src = to_fp8(src.float() / _per_head(scale, src.device), cache_dtype or cache.dtype)
    real = _real(cache, slots, paged, skip_slot)
    bits(cache)[_index(cache, slots[real], paged)] = bits(src)[: len(slots)][real]


def scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    paged: bool = False,
    k_scale: Scale = None,
    v_scale: Scale = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
) -> None:
    """See `kv_copy.scatter_kv`."""
    check_scatter_kv(k_cache, v_cache, slots, k, v, k_scale, v_scale, paged, skip_slot, cache_dtype)
    scatter(k_cache, slots, k, paged=paged, scale=k_scale, skip_slot=skip_slot, cache_dtype=cache_dtype)
    scatter(v_cache, slots, v, paged=paged, scale=v_scale, skip_slot=skip_slot, cache_dtype=cache_dtype)


@torch.no_grad()
def scatter_mla(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    *,
    paged: bool = False,
    scale: Scale = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
) -> None:
    """See `kv_copy.scatter_mla`."""
    check_scatter_mla(cache, slots, latent, rope, scale, paged, skip_slot, cache_dtype)
    for part, src in ((cache[..., : latent.shape[-1]], latent), (cache[..., latent.shape[-1] :], rope)):
        rows = src.reshape(len(src), *part.shape[1 + paged :])
        scatter(part, slots, rows, paged=paged, scale=scale, skip_slot=skip_slot, cache_dtype=cache_dtype)


@torch.no_grad()
def gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    scale: Scale = None,
    dtype: torch.dtype | None = None,
    cache_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `kv_copy.gather`."""
    results = check_gather(cache, slots, scale, paged, dtype, cache_dtype)
    check_out(out, results, cache.device)
    real, rows = _real(cache, slots, paged), results[0].allocate(cache.device)
    found = bits(cache)[_index(cache, slots[real], paged)]
    if scale is not None:
        values = found.view(cache_dtype or cache.dtype).float()
        found = bits((values * _per_head(scale, cache.device)).to(rows.dtype))
    bits(rows).zero_()[real] = found
    return deliver(rows, out)


@torch.no_grad()
def scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    *,
    paged: bool = False,
    ue8m0: bool = False,
    skip_slot: int | None = None,
) -> None:
    """See `kv_copy.scatter_mla_fp8`."""
    check_scatter_mla_fp8(cache, slots, latent, rope, paged, ue8m0, skip_slot)
    groups = latent[: len(slots)].reshape(-1, GROUPS, GROUP_DIM)
    parts = *quantize_rows(groups, ue8m0, torch.float8_e4m3fn), rope[: len(slots)].bfloat16()
    rows = torch.cat(
        [part.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.uint8) for part in parts], 1
    )
    scatter(bits(cache).flatten(1 + paged), slots, rows, paged=paged, skip_slot=skip_slot)


@torch.no_grad()
def gather_mla_fp8(
    cache: torch.Tensor, slots: torch.Tensor, *, paged: bool = False, out: torch.Tensor | None = None
) -> torch.Tensor:
    """See `kv_copy.gather_mla_fp8`."""
    results = check_gather_mla_fp8(cache, slots, paged)
    check_out(out, results, cache.device)
    return deliver(decode_rows(gather(bits(cache), slots, paged=paged)).view(results[0].shape), out)


@torch.no_grad()
def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    paged: bool = False,
    disjoint: bool = False,
) -> None:
    """See `kv_copy.move`."""
    check_move(src_slots, dst_slots, caches, paged, disjoint)
    # All are read first, because layers may share a cache.
    moved = [gather(cache, src_slots, paged=paged) for cache in caches]
    for cache, rows in zip(caches, moved, strict=True):
        scatter(cache, torch.where(_real(cache, src_slots, paged), dst_slots, -1), rows, paged=paged)


def check_slots(slots: torch.Tensor, num_slots: int, *, skip_slot: int | None = None) -> None:
    """See `kv_copy.check_slots`."""
    refuse_slot(slots, num_slots, int(first_bad_slot(slots, num_slots, skip_slot)))
