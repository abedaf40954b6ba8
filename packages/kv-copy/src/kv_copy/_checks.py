"""The checks that several operations share."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch

from ._runtime.checks import FLOAT_DTYPES, MAX_ROW_ELEMENTS, check_dtype, check_tensor, check_writable, slot_axes
from ._runtime.fp8 import FP8_DTYPES
from ._runtime.parameters import Free
from ._runtime.scales import Scale, check_scale, held_dtype

SlotsToRead = Annotated[torch.Tensor, Free(slice(None))]  # of any shape


def check_cache(name: str, cache: torch.Tensor, paged: bool, device: torch.device | None = None) -> tuple[int, ...]:
    """Check a cache and return the shape of its rows."""
    leading = slot_axes(paged)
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


def check_rows(name: str, src: torch.Tensor, slots: torch.Tensor, *rows: Sequence[int | str]) -> None:
    check_tensor(name, src, *[["tokens", *row] for row in rows], device=slots.device)
    if src.shape[0] < slots.shape[0]:
        raise ValueError(f"{name} must have a row for each of the {slots.shape[0]} slots, got {src.shape[0]}")


def _check_source_dtype(name: str, dtype: torch.dtype, held: torch.dtype, scale_name: str, scale: Scale) -> None:
    if scale is None and held in FP8_DTYPES and dtype in FLOAT_DTYPES:
        raise TypeError(f"{scale_name} must be given to write {dtype} to a cache of {held}, got None")
    check_dtype(name, dtype, [held] if scale is None else FLOAT_DTYPES)


def check_write(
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
    check_rows(src_name, src, slots, *(src_rows or [row]))
    _check_source_dtype(src_name, src.dtype, held, scale_name, scale)
