"""What each operation accepts and returns, for both back ends."""

import math

import torch

from ._runtime.checks import INDEX_DTYPES, Result, check_bool, check_int, check_tensor, check_writable

MAX_ROW_ELEMENTS = 2**30


def _check_cache(name: str, cache: torch.Tensor, paged: bool, device: torch.device | None = None) -> tuple[int, ...]:
    """Check a cache and return the shape of its rows."""
    check_bool("paged", paged)
    leading = ["pages", "page_size"] if paged else ["slots"]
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


def _check_source(name: str, src: torch.Tensor, cache: torch.Tensor, row: tuple[int, ...], tokens: int) -> None:
    check_tensor(name, src, ["tokens", *row], dtypes=[cache.dtype], device=cache.device)
    if src.shape[0] < tokens:
        raise ValueError(f"{name} must have a row for each of the {tokens} slots, got {src.shape[0]}")


def _check_slots(slots: torch.Tensor, skip_slot: int | None, device: torch.device) -> None:
    check_tensor("slots", slots, ["tokens"], dtypes=INDEX_DTYPES, device=device)
    if skip_slot is not None:
        check_int("skip_slot", skip_slot)


def check_scatter(
    cache: torch.Tensor, slots: torch.Tensor, src: torch.Tensor, paged: bool, skip_slot: int | None
) -> None:
    row = _check_cache("cache", cache, paged)
    check_writable("cache", cache)
    _check_slots(slots, skip_slot, cache.device)
    _check_source("src", src, cache, row, slots.shape[0])


def check_scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    paged: bool,
    skip_slot: int | None,
) -> None:
    k_row = _check_cache("k_cache", k_cache, paged)
    v_row = _check_cache("v_cache", v_cache, paged, k_cache.device)
    k_slots, v_slots = list(k_cache.shape[: 1 + paged]), list(v_cache.shape[: 1 + paged])
    if k_slots != v_slots:
        raise ValueError(f"v_cache must have k_cache's slots, {k_slots}, got {v_slots}")
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    _check_slots(slots, skip_slot, k_cache.device)
    _check_source("k", k, k_cache, k_row, slots.shape[0])
    _check_source("v", v, v_cache, v_row, slots.shape[0])


def check_gather(cache: torch.Tensor, slots: torch.Tensor, paged: bool) -> list[Result]:
    row = _check_cache("cache", cache, paged)
    check_tensor("slots", slots, dtypes=INDEX_DTYPES, device=cache.device)
    return [Result((*slots.shape, *row), cache.dtype)]
