"""The package's functions in plain PyTorch. `backend="torch"` runs these, and the kernels are tested against them."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from . import _check_slots
from ._gather import gather_op
from ._mla_fp8 import gather_mla_fp8_op, scatter_mla_fp8_op
from ._move import move_op
from ._runtime.checks import slot_to_skip
from ._runtime.fp4 import FP4_MAX, MIN_FP4_SCALE, to_fp4
from ._runtime.fp8 import quantize_rows, to_fp8
from ._runtime.row_formats import E8M0, FORMATS, RowFormat
from ._runtime.scales import Scale
from ._runtime.torch_functions import bits, deliver, in_cache, slot_index
from ._runtime.torch_row_formats import decoded_rows, row_sections
from ._scatter import scatter_kv_op, scatter_mla_op, scatter_op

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


def _per_head(scale: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A scale that broadcasts over rows. It is never 0-D, where torch may multiply by the reciprocal instead."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(-1, 1)


@scatter_op.reference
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
    if scale is not None:
        src = to_fp8(src.float() / _per_head(scale, src.device), cache_dtype or cache.dtype)
    real = in_cache(cache, slots, paged, skip_slot)
    bits(cache)[slot_index(cache, slots[real], paged)] = bits(src)[: len(slots)][real]


@scatter_kv_op.reference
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
    scatter(k_cache, slots, k, paged=paged, scale=k_scale, skip_slot=skip_slot, cache_dtype=cache_dtype)
    scatter(v_cache, slots, v, paged=paged, scale=v_scale, skip_slot=skip_slot, cache_dtype=cache_dtype)


@scatter_mla_op.reference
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
    for part, src in ((cache[..., : latent.shape[-1]], latent), (cache[..., latent.shape[-1] :], rope)):
        rows = src.reshape(len(src), *part.shape[1 + paged :])
        scatter(part, slots, rows, paged=paged, scale=scale, skip_slot=skip_slot, cache_dtype=cache_dtype)


@gather_op.reference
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
    real = in_cache(cache, slots, paged)
    rows = cache.new_empty(*slots.shape, *cache.shape[1 + paged :], dtype=dtype or cache_dtype or cache.dtype)
    found = bits(cache)[slot_index(cache, slots[real], paged)]
    if scale is not None:
        values = found.view(cache_dtype or cache.dtype).float()
        found = bits((values * _per_head(scale, cache.device)).to(rows.dtype))
    bits(rows).zero_()[real] = found
    return deliver(rows, out)


def _quantize(values: torch.Tensor, row: RowFormat, ue8m0: bool, min_scale: float | None) -> list[torch.Tensor]:
    """The codes and the scales of float32 `[tokens, row.quantized]`, as they are stored."""
    groups = values.unflatten(1, (-1, row.group))
    if row.code_bits == 4:
        scales = (groups.abs().amax(2) * (1 / FP4_MAX)).clamp(min=max(MIN_FP4_SCALE, min_scale or 0))
        scales = to_fp8(scales, torch.float8_e4m3fn)
        return [to_fp4(groups / scales.float()[..., None]), scales]
    codes, scales = quantize_rows(groups, ue8m0 or row.scale == E8M0, torch.float8_e4m3fn, min_scale)
    if row.scale == E8M0:
        scales = pad((scales.view(torch.int32) >> 23).byte(), (0, row.scale_bytes - scales.shape[1]))
    return [codes, scales]


@scatter_mla_fp8_op.reference
def scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    *,
    paged: bool = False,
    format: str = "v32",
    ue8m0: bool = False,
    min_scale: float | None = None,
    skip_slot: int | None = None,
) -> None:
    """See `kv_copy.scatter_mla_fp8`."""
    row, sources = FORMATS[format], [each[: len(slots)].flatten(1) for each in (latent, rope) if each is not None]
    values = torch.cat([each.float() for each in sources], 1)[:, : row.quantized]
    ropes = torch.cat([each.bfloat16() for each in sources], 1)[:, row.quantized :]
    parts = [*_quantize(values, row, ue8m0, min_scale), pad(ropes, (0, row.rope - ropes.shape[1]))]
    for section, part in zip(row_sections(cache, row, paged), parts[: 3 if row.rope else 2], strict=False):
        stored = part.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scatter(section, slots, stored, paged=paged, skip_slot=skip_slot)


@gather_mla_fp8_op.reference
def gather_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    format: str = "v32",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `kv_copy.gather_mla_fp8`."""
    return deliver(decoded_rows(cache, slots, FORMATS[format], paged), out)


@move_op.reference
def move(
    caches: Sequence[torch.Tensor],
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
    *,
    paged: bool = False,
    format: str | None = None,
    disjoint: bool = False,
) -> None:
    """See `kv_copy.move`."""
    if format is not None:
        caches = [section for cache in caches for section in row_sections(cache, FORMATS[format], paged)]
    # All are read first, because layers may share a cache.
    moved = [gather(cache, src_slots, paged=paged) for cache in caches]
    for cache, rows in zip(caches, moved, strict=True):
        scatter(cache, torch.where(in_cache(cache, src_slots, paged), dst_slots, -1), rows, paged=paged)


@_check_slots.first_bad_slot_op.reference
def _first_bad_slot(slots: torch.Tensor, num_slots: int, skip_slot: int | None) -> torch.Tensor:
    ordered, index = slots.long().sort(stable=True)
    bad = ordered >= num_slots
    bad[1:] |= ordered[1:] == ordered[:-1]
    bad &= (ordered >= 0) & (ordered != slot_to_skip(skip_slot))
    return pad(index[bad], (0, 1), value=len(slots)).min()


def check_slots(slots: torch.Tensor, num_slots: int, *, skip_slot: int | None = None) -> None:
    """See `kv_copy.check_slots`."""
    _check_slots.check_slots(slots, num_slots, skip_slot=skip_slot, backend="torch")
