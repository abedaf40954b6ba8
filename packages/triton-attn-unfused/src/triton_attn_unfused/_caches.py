"""The caches that sparse and paged attention read: their checks, and what the back ends need to know of them."""

from typing import NamedTuple

import torch

from ._checks import check_groups, check_sizes, refuse_given
from ._runtime.checks import FLOAT_DTYPES, check_dtype, check_same_slots, check_tensor, slot_axes
from ._runtime.fp8 import FP8_DTYPES
from ._runtime.row_formats import CACHE_DTYPES, FORMATS, LATENT_DIM, RowFormat, check_format, check_formatted_cache
from ._runtime.scales import Scale, check_scale, held_dtype


class Stored(NamedTuple):
    """A cache, and how it holds its vectors."""

    cache: torch.Tensor
    paged: bool
    kv_heads: int
    dim: int  # how many of each vector's first values are read
    row: RowFormat | None = None
    scale: Scale = None
    fp8: torch.dtype | None = None  # the dtype that `scale` multiplies


def _formatted(name: str, cache: torch.Tensor, q: torch.Tensor, paged: bool, row: RowFormat) -> Stored:
    check_formatted_cache(name, cache, row, paged)
    shapes: list[list[int | str]] = [["queries", "heads", dim] for dim in sorted({row.dim, LATENT_DIM})]
    check_tensor("q", q, *shapes, dtypes=[torch.bfloat16])
    return Stored(cache, paged, 1, q.shape[2], row)


def check_stored(
    names: tuple[str, str, str | None],
    cache: torch.Tensor,
    q: torch.Tensor,
    paged: bool,
    format: str | None,
    scale: Scale = None,
    cache_dtype: torch.dtype | None = None,
    dim: int | str = "v_dim",
) -> Stored:
    """`names` are those of the cache, its format and its scale, if it can have one."""
    (name, format_name, scale_name), leading = names, slot_axes(paged)
    quantized = CACHE_DTYPES if scale_name is None else (*FP8_DTYPES, torch.uint8, torch.int8)
    check_tensor(name, cache, dtypes=[q.dtype, *quantized], device=q.device)
    if format is not None:
        row = check_format(format_name, format, paged)
        if scale_name is not None:
            refuse_given(f"with {format_name}={format!r}", **{scale_name: scale}, cache_dtype=cache_dtype)
        return _formatted(name, cache, q, paged, row)
    if scale is None and cache_dtype is None and cache.dtype in CACHE_DTYPES:
        if cache.shape[-1:] == (FORMATS["v32"].row_bytes,):
            return _formatted(name, cache, q, paged, FORMATS["v32"])
        if cache.dtype not in FP8_DTYPES or scale_name is None:
            may_be_fp8 = scale_name is not None and cache.dtype == torch.uint8
            as_fp8 = f"or cache_dtype and {scale_name} must describe its fp8 values, " if may_be_fp8 else ""
            raise ValueError(
                f"{name} must have shape [..., 656], or {format_name} must name its rows' format, {as_fp8}"
                f"got {cache.dtype} of shape {list(cache.shape)}"
            )

    check_tensor(name, cache, [*leading, "kv_heads", dim], [*leading, dim])
    vectors, held = tuple(cache.shape[len(leading) :]), held_dtype(name, cache, cache_dtype)
    if scale_name is not None and scale is not None:
        check_scale(scale_name, scale, cache, held, vectors)
    elif scale_name is not None and held in FP8_DTYPES:
        raise TypeError(f"{scale_name} must be given to read a cache of {held}, got None")
    else:
        check_dtype(name, held, [q.dtype])
    kv_heads = vectors[0] if len(vectors) == 2 else 1
    return Stored(cache, paged, kv_heads, vectors[-1], None, scale, None if scale is None else held)


def check_queries(q: torch.Tensor) -> None:
    check_tensor("q", q, ["queries", "heads", "dim"], dtypes=FLOAT_DTYPES)
    check_sizes("q", [], q.shape[2])


def check_keys(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    paged: bool,
    format: str | None,
    k_scale: Scale,
    cache_dtype: torch.dtype | None,
) -> Stored:
    check_queries(q)
    keys = check_stored(("k_cache", "format", "k_scale"), k_cache, q, paged, format, k_scale, cache_dtype, q.shape[2])
    check_groups("k_cache", keys.kv_heads, q.shape[1])
    return keys


def check_caches(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    paged: bool,
    format: str | None,
    k_scale: Scale,
    v_scale: Scale,
    cache_dtype: torch.dtype | None,
) -> tuple[Stored, Stored]:
    """Return the keys and the values."""
    keys = check_keys(q, k_cache, paged, format, k_scale, cache_dtype)
    values = check_stored(("v_cache", "format", "v_scale"), v_cache, q, paged, format, v_scale, cache_dtype)
    values = values if values.row is None else values._replace(dim=LATENT_DIM)
    check_same_slots("v_cache", v_cache, "k_cache", k_cache, paged)
    check_sizes("v_cache", [], values.dim)
    if values.kv_heads != keys.kv_heads:
        raise ValueError(f"v_cache must have k_cache's {keys.kv_heads} heads, got {values.kv_heads}")
    if values.row != keys.row:
        raise TypeError(f"v_cache must have 656-byte rows if and only if k_cache has, got {v_cache.dtype}")
    return keys, values
