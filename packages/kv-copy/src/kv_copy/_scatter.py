"""Writing rows to a cache."""

import math

import torch

from ._checks import check_cache, check_write
from ._runtime.backend import Backend
from ._runtime.checks import check_same_slots, check_slots_to_write
from ._runtime.operation import operation
from ._runtime.parameters import Batched, WrittenCache
from ._runtime.scales import Scale


@operation()
def scatter_op(
    cache: WrittenCache,
    slots: Batched,
    src: Batched,
    paged: bool,
    scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    row = check_cache("cache", cache, paged)
    check_slots_to_write(slots, skip_slot, cache.device)
    check_write(("cache", "src", "scale"), cache, src, scale, slots, row, cache_dtype)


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
    """Write `cache[slots[i]] = src[i]`, bit for bit, or `src[i] / scale`. The write records no gradient.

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
    scatter_op(cache, slots, src, paged, scale, skip_slot, cache_dtype, backend)


@operation()
def scatter_kv_op(
    k_cache: WrittenCache,
    v_cache: WrittenCache,
    slots: Batched,
    k: Batched,
    v: Batched,
    paged: bool,
    k_scale: Scale,
    v_scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    k_row = check_cache("k_cache", k_cache, paged)
    v_row = check_cache("v_cache", v_cache, paged, k_cache.device)
    check_same_slots("v_cache", v_cache, "k_cache", k_cache, paged)
    check_slots_to_write(slots, skip_slot, k_cache.device)
    check_write(("k_cache", "k", "k_scale"), k_cache, k, k_scale, slots, k_row, cache_dtype)
    check_write(("v_cache", "v", "v_scale"), v_cache, v, v_scale, slots, v_row, cache_dtype)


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
    scatter_kv_op(k_cache, v_cache, slots, k, v, paged, k_scale, v_scale, skip_slot, cache_dtype, backend)


@operation()
def scatter_mla_op(
    cache: WrittenCache,
    slots: Batched,
    latent: Batched,
    rope: Batched,
    paged: bool,
    scale: Scale,
    skip_slot: int | None,
    cache_dtype: torch.dtype | None,
) -> None:
    row = check_cache("cache", cache, paged)
    check_slots_to_write(slots, skip_slot, cache.device)
    # Engines differ on whether MLA's one head has a dimension.
    parts: list[list[int | str]] = [["dim"], [1, "dim"]] if math.prod(row[:-1]) == 1 else [[row[0], "dim"]]
    check_write(("cache", "latent", "scale"), cache, latent, scale, slots, row, cache_dtype, *parts)
    check_write(("cache", "rope", "scale"), cache, rope, scale, slots, row, cache_dtype, *parts)
    if latent.shape[-1] + rope.shape[-1] != row[-1]:
        raise ValueError(
            f"latent and rope must together be as wide as the cache's {row[-1]}, "
            f"got {latent.shape[-1]} and {rope.shape[-1]}"
        )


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
    scatter_mla_op(cache, slots, latent, rope, paged, scale, skip_slot, cache_dtype, backend)
