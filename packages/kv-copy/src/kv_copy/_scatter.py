"""Writing rows to a cache."""

import torch

from . import reference
from ._checks import check_scatter, check_scatter_kv
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_scatter: Operation[None] = Operation(
    "scatter",
    "Tensor(a!) cache, Tensor slots, Tensor src",
    "bool paged, SymInt? skip_slot",
    check=check_scatter,
    plan="scatter.plan_scatter",
    reference=reference.scatter,
)
_scatter_kv: Operation[None] = Operation(
    "scatter_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor k, Tensor v",
    "bool paged, SymInt? skip_slot",
    check=check_scatter_kv,
    plan="scatter.plan_scatter_kv",
    reference=reference.scatter_kv,
)


def scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    *,
    paged: bool = False,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Write `cache[slots[i]] = src[i]`, bit for bit. For inference: no gradient is recorded.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`. A row has one or two dimensions.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        src: `[tokens, *row]` in the cache's dtype. Further rows are ignored.
        paged: whether the cache's first two dimensions together count the slots.
        skip_slot: one more slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    _scatter((cache, slots, src), (paged, skip_slot), backend)


def scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    paged: bool = False,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """`scatter` keys and values to the same slots of two caches, in one launch.

    K and V rows may differ in shape and dtype. The caches may be two disjoint views of one buffer.
    """
    _scatter_kv((k_cache, v_cache, slots, k, v), (paged, skip_slot), backend)
