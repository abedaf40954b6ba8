"""Sparse attention with FlashMLA's statistics, for the drop-ins.

Its log-sum-exp leaves out the sink, and is +inf for a query with nothing to attend. It also gives the largest logit.
"""

from typing import Annotated

import torch

from ._caches import check_queries, check_stored
from ._runtime.checks import check_bool, check_int
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, Free
from ._runtime.plan import Result
from ._runtime.row_formats import LATENT_DIM
from ._sparse_ops import FOR_GRADIENT, check_options
from ._sparse_sources import Selected, Source, check_source, with_extra


def check_mla_sources(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    paged: bool,
    format: str | None,
    counts: torch.Tensor | None,
    queries_per_count: int | None,
    extra_cache: torch.Tensor | None,
    extra_slots: torch.Tensor | None,
    extra_counts: torch.Tensor | None,
    extra_format: str | None,
) -> tuple[Source, ...]:
    check_queries(q)
    if queries_per_count is not None:
        check_int("queries_per_count", queries_per_count, 1)
    if q.shape[2] < LATENT_DIM:
        raise ValueError(f"q must have a dim of at least {LATENT_DIM}, got {q.shape[2]}")
    keys = check_stored(("cache", "format", None), cache, q, paged, format, dim=q.shape[2])
    if keys.kv_heads != 1:
        raise ValueError(f"cache must have one head, got {keys.kv_heads}")
    main = check_source("", q, keys, keys._replace(dim=LATENT_DIM), slots, counts, queries_per_count)
    return with_extra(q, main, extra_cache, extra_slots, extra_counts, extra_format)


@operation(outs=1, for_gradient=FOR_GRADIENT)
def flash_mla_op(
    q: Batched, cache: Cache, slots: Selected, scale: float | None, sinks: torch.Tensor | None, paged: bool,
    format: str | None, counts: Batched | None, queries_per_count: Annotated[int | None, Free()],
    extra_cache: Cache | None, extra_slots: Selected | None, extra_counts: Batched | None, extra_format: str | None,
    batch_invariant: bool, base_2: bool,
) -> tuple[Result, Result, Result]:  # fmt: skip
    extra = extra_cache, extra_slots, extra_counts, extra_format
    sources = check_mla_sources(q, cache, slots, paged, format, counts, queries_per_count, *extra)
    check_bool("base_2", base_2)
    out, lse = check_options(q, sources, scale, sinks, batch_invariant)
    return out, Result("max_logits", lse.shape, lse.dtype), lse
