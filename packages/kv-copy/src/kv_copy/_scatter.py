"""Writing rows to a cache."""

import torch

from . import reference
from ._checks import check_scatter, check_scatter_kv, check_scatter_mla
from ._runtime.backend import Backend
from ._runtime.operation import Operation
from ._scales import as_scale

_OPTIONS = "bool paged, SymInt? skip_slot, ScalarType? cache_dtype"
_scatter: Operation[None] = Operation(
    "scatter",
    "Tensor(a!) cache, Tensor slots, Tensor src, Tensor|float scale",
    _OPTIONS,
    check=check_scatter,
    plan="scatter.plan_scatter",
    reference=reference.scatter,
)
_scatter_kv: Operation[None] = Operation(
    "scatter_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor k, Tensor v, "
    "Tensor|float k_scale, Tensor|float v_scale",
    _OPTIONS,
    check=check_scatter_kv,
    plan="scatter.plan_scatter_kv",
    reference=reference.scatter_kv,
)
_scatter_mla: Operation[None] = Operation(
    "scatter_mla",
    "Tensor(a!) cache, Tensor slots, Tensor latent, Tensor rope, Tensor|float scale",
    _OPTIONS,
    check=check_scatter_mla,
    plan="scatter.plan_scatter_mla",
    reference=reference.scatter_mla,
)


def scatter(
    cache: torch.Tensor,
    slots: torch.Tensor,
    src: torch.Tensor,
    *,
    paged: bool = False,
    scale: float | torch.Tensor | None = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> None:
    """Write `cache[slots[i]] = src[i]`, bit for bit, or `src[i] / scale`. For inference: no gradient is recorded.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`. A row has one or two dimensions.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        src: `[tokens, *row]` in the cache's dtype, or with `scale` in float16, bfloat16 or float32. Further rows
            are ignored.
        paged: whether the cache's first two dimensions together count the slots.
        scale: for an fp8 cache, a float, or a tensor on its device with one value or one per head. The quotient
            is rounded to nearest even and saturates.
        skip_slot: one more slot that is never written.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    _scatter((cache, slots, src, as_scale("scale", scale)), (paged, skip_slot, cache_dtype), backend)


def scatter_kv(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    paged: bool = False,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> None:
    """`scatter` keys and values to the same slots of two caches, in one launch.

    K and V rows may differ in shape and dtype. The caches may be two disjoint views of one buffer.
    """
    operands = k_cache, v_cache, slots, k, v, as_scale("k_scale", k_scale), as_scale("v_scale", v_scale)
    _scatter_kv(operands, (paged, skip_slot, cache_dtype), backend)


def scatter_mla(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    *,
    paged: bool = False,
    scale: float | torch.Tensor | None = None,
    skip_slot: int | None = None,
    cache_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> None:
    """`scatter` rows that are `latent` and `rope` side by side, in one launch and without joining them first.

    With one head, the cache's rows and each source may be `[dim]` or `[1, dim]`.
    """
    _scatter_mla((cache, slots, latent, rope, as_scale("scale", scale)), (paged, skip_slot, cache_dtype), backend)
