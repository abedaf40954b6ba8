"""The caches and slots that sparse attention reads: their checks, and what the back ends need to know of them."""

from typing import Annotated, NamedTuple

import torch

from ._caches import Stored, check_caches, check_stored
from ._checks import check_sizes, refuse_given
from ._runtime.checks import INDEX_DTYPES, check_tensor
from ._runtime.parameters import Free
from ._runtime.scales import Scale

Selected = Annotated[torch.Tensor, Free(0, slice(-1, None))]  # [queries, k] or [queries, kv_heads, k]


class Source(NamedTuple):
    keys: Stored
    values: Stored
    slots: torch.Tensor
    counts: torch.Tensor | None
    queries_per_count: int | None = None  # None if each has its own


def check_source(
    prefix: str,
    q: torch.Tensor,
    keys: Stored,
    values: Stored,
    slots: torch.Tensor,
    counts: torch.Tensor | None,
    queries_per_count: int | None = None,
) -> Source:
    queries = q.shape[0]
    shapes: list[list[int | str]] = [[queries, "k"], [queries, keys.kv_heads, "k"]]
    check_tensor(f"{prefix}slots", slots, *shapes, dtypes=INDEX_DTYPES, device=q.device)
    check_sizes(f"{prefix}slots", [slots.shape[-1]])
    if counts is not None:
        shape: list[int | str] = [queries if queries_per_count is None else "requests"]
        check_tensor(f"{prefix}counts", counts, shape, dtypes=INDEX_DTYPES, device=q.device)
        if queries_per_count is not None and counts.shape[0] * queries_per_count < queries:
            raise ValueError(f"{prefix}counts must have an entry for each request, got {counts.shape[0]}")
    return Source(keys, values, slots, counts, queries_per_count)


def with_extra(
    q: torch.Tensor,
    main: Source,
    cache: torch.Tensor | None,
    slots: torch.Tensor | None,
    counts: torch.Tensor | None,
    format: str | None,
) -> tuple[Source, ...]:
    """The main source, and any extra one."""
    if cache is None:
        refuse_given("without an extra cache", extra_slots=slots, extra_counts=counts, extra_format=format)
        return (main,)
    keys = check_stored(("extra_cache", "extra_format", None), cache, q, main.keys.paged, format, dim=q.shape[2])
    if keys.kv_heads != main.keys.kv_heads:
        raise ValueError(f"extra_cache must have the main cache's {main.keys.kv_heads} heads, got {keys.kv_heads}")
    if main.values.dim > keys.dim:
        raise ValueError(f"extra_cache must have keys as wide as the values, {main.values.dim}, got {keys.dim}")
    if slots is None:
        raise TypeError("extra_slots must be given with an extra cache, got None")
    values = keys._replace(dim=main.values.dim)
    extra = check_source("extra_", q, keys, values, slots, counts, main.queries_per_count)
    check_sizes("extra_slots, with the main ones,", [main.slots.shape[-1] + slots.shape[-1]])
    return main, extra


def check_sources(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    paged: bool,
    format: str | None,
    k_scale: Scale,
    v_scale: Scale,
    cache_dtype: torch.dtype | None,
    counts: torch.Tensor | None,
    extra_cache: torch.Tensor | None,
    extra_slots: torch.Tensor | None,
    extra_counts: torch.Tensor | None,
    extra_format: str | None,
) -> tuple[Source, ...]:
    """Those of a call of `sparse_attention`."""
    keys, values = check_caches(q, k_cache, v_cache, paged, format, k_scale, v_scale, cache_dtype)
    main = check_source("", q, keys, values, slots, counts)
    return with_extra(q, main, extra_cache, extra_slots, extra_counts, extra_format)
