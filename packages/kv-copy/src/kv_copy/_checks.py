"""What each operation accepts and returns, for both back ends."""

import math
from collections.abc import Sequence

import torch

from ._runtime import mla_row
from ._runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Result,
    check_bool,
    check_dtype,
    check_int,
    check_slots_to_write,
    check_tensor,
    check_writable,
)
from ._runtime.fp8 import FP8_DTYPES
from ._runtime.mla_row import LATENT_DIM, ROPE_DIM
from ._scales import Scale, check_scale, held_dtype

MAX_ROW_ELEMENTS = 2**30
MAX_CACHES = 448  # their addresses are a kernel's arguments, which must fit in 4 KB


def _leading(paged: bool) -> list[int | str]:
    check_bool("paged", paged)
    return ["pages", "page_size"] if paged else ["slots"]


def _check_cache(name: str, cache: torch.Tensor, paged: bool, device: torch.device | None = None) -> tuple[int, ...]:
    """Check a cache and return the shape of its rows."""
    leading = _leading(paged)
    try:
        check_tensor(name, cache, [*leading, "dim"], [*leading, "heads", "dim"], device=device)
    except ValueError as error:
        if not paged and cache.ndim == 4:
            raise ValueError(f"{error}; kv_copy's own functions take a paged cache with paged=True") from None
        raise
    row = tuple(cache.shape[len(leading) :])
    if math.prod(row) > MAX_ROW_ELEMENTS:
        raise ValueError(f"{name} must have rows of at most {MAX_ROW_ELEMENTS} elements, got {math.prod(row)}")
    return row


def _check_same_slots(name: str, cache: torch.Tensor, first_name: str, first: torch.Tensor, paged: bool) -> None:
    slots, wanted = list(cache.shape[: 1 + paged]), list(first.shape[: 1 + paged])
    if slots != wanted:
        raise ValueError(f"{name} must have {first_name}'s slots, {wanted}, got {slots}")


def _check_rows(name: str, src: torch.Tensor, slots: torch.Tensor, *rows: Sequence[int | str]) -> None:
    check_tensor(name, src, *[["tokens", *row] for row in rows], device=slots.device)
    if src.shape[0] < slots.shape[0]:
        raise ValueError(f"{name} must have a row for each of the {slots.shape[0]} slots, got {src.shape[0]}")


def _check_source_dtype(name: str, dtype: torch.dtype, held: torch.dtype, scale_name: str, scale: Scale) -> None:
    if scale is None and held in FP8_DTYPES and dtype in FLOAT_DTYPES:
        raise TypeError(f"{scale_name} must be given to write {dtype} to a cache of {held}, got None")
    check_dtype(name, dtype, [held] if scale is None else FLOAT_DTYPES)


def _check_write(
    names: tuple[str, str, str],
    cache: torch.Tensor,
    src: torch.Tensor,
    scale: Scale,
    slots: torch.Tensor,
    row: tuple[int, ...],
    cache_dtype: torch.dtype | None,
    *src_rows: Sequence[int | str],
) -> None:
    cache_name, src_name, scale_name = names
    check_writable(cache_name, cache)
    held = held_dtype(cache_name, cache, cache_dtype)
    if scale is not None:
        check_scale(scale_name, scale, cache, held, row)
    _check_rows(src_name, src, slots, *(src_rows or [row]))
    _check_source_dtype(src_name, src.dtype, held, scale_name, scale)


def check_scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    row = _check_cache("cache", cache, paged)
    check_slots_to_write(slots, skip_slot, cache.device)
    _check_write(("cache", "src", "scale"), cache, src, scale, slots, row, cache_dtype)


def check_scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: Scale,
    v_scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    k_row = _check_cache("k_cache", k_cache, paged)
    v_row = _check_cache("v_cache", v_cache, paged, k_cache.device)
    _check_same_slots("v_cache", v_cache, "k_cache", k_cache, paged)
    check_slots_to_write(slots, skip_slot, k_cache.device)
    _check_write(("k_cache", "k", "k_scale"), k_cache, k, k_scale, slots, k_row, cache_dtype)
    _check_write(("v_cache", "v", "v_scale"), v_cache, v, v_scale, slots, v_row, cache_dtype)


def check_scatter_mla(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    scale: Scale,
    paged: bool,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    row = _check_cache("cache", cache, paged)
    check_slots_to_write(slots, skip_slot, cache.device)
    # Engines differ on whether MLA's one head has a dimension.
    parts: list[list[int | str]] = [["dim"], [1, "dim"]] if math.prod(row[:-1]) == 1 else [[row[0], "dim"]]
    _check_write(("cache", "latent", "scale"), cache, latent, scale, slots, row, cache_dtype, *parts)
    _check_write(("cache", "rope", "scale"), cache, rope, scale, slots, row, cache_dtype, *parts)
    if latent.shape[-1] + rope.shape[-1] != row[-1]:
        raise ValueError(
            f"latent and rope must together be as wide as the cache's {row[-1]}, "
            f"got {latent.shape[-1]} and {rope.shape[-1]}"
        )


def check_gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: Scale,
    paged: bool,
    dtype: torch.dtype | None,
    cache_dtype: torch.dtype | None,
) -> list[Result]:
    row = _check_cache("cache", cache, paged)
    check_tensor("slots", slots, dtypes=INDEX_DTYPES, device=cache.device)
    held = held_dtype("cache", cache, cache_dtype)
    if scale is not None:
        check_scale("scale", scale, cache, held, row)
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    elif held in FP8_DTYPES and dtype in FLOAT_DTYPES:
        raise TypeError(f"scale must be given to read {dtype} from a cache of {held}, got None")
    elif dtype is not None:
        check_dtype("dtype", dtype, [held])
    return [Result((*slots.shape, *row), dtype or held)]


def check_scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    paged: bool,
    ue8m0: bool,
    skip_slot: int | None,
) -> None:
    mla_row.check_cache("cache", cache, *_leading(paged))
    check_writable("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    check_bool("ue8m0", ue8m0)
    for name, src, dim in (("latent", latent, LATENT_DIM), ("rope", rope, ROPE_DIM)):
        _check_rows(name, src, slots, [dim], [1, dim])
        check_dtype(name, src.dtype, FLOAT_DTYPES)


def check_gather_mla_fp8(cache: torch.Tensor, slots: torch.Tensor, paged: bool) -> list[Result]:
    mla_row.check_cache("cache", cache, *_leading(paged))
    check_tensor("slots", slots, dtypes=INDEX_DTYPES, device=cache.device)
    return [Result((*slots.shape, LATENT_DIM + ROPE_DIM), torch.bfloat16)]


def check_cache_list(caches: object) -> None:
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"caches must be a list of tensors, got {type(caches).__name__}")
    if len(caches) > MAX_CACHES:
        raise ValueError(f"caches must hold at most {MAX_CACHES} tensors, got {len(caches)}")


def check_move(
    src_slots: torch.Tensor, dst_slots: torch.Tensor, caches: Sequence[torch.Tensor], paged: bool, disjoint: bool
) -> None:
    check_cache_list(caches)
    check_bool("paged", paged)
    check_bool("disjoint", disjoint)
    check_tensor("src_slots", src_slots, ["pairs"], dtypes=INDEX_DTYPES)
    check_tensor("dst_slots", dst_slots, src_slots.shape, dtypes=INDEX_DTYPES, device=src_slots.device)
    for i, cache in enumerate(caches):
        _check_cache(f"caches[{i}]", cache, paged, src_slots.device)
        _check_same_slots(f"caches[{i}]", cache, "caches[0]", caches[0], paged)
        check_writable(f"caches[{i}]", cache)


def check_first_bad_slot(slots: torch.Tensor, num_slots: int, skip_slot: int | None) -> list[Result]:
    check_slots_to_write(slots, skip_slot, None)
    check_int("num_slots", num_slots, 0)
    return [Result((), torch.int64)]
