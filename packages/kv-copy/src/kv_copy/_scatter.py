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
    """Write each token's row to its slot: `cache[slots[i]] = src[i]`.

    Without `scale`, rows are copied bit for bit. With `scale`, the cache is fp8 and receives `src[i] / scale`. The
    division is correctly rounded. The cast rounds to nearest even and saturates, and NaN stays NaN.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`. A row is `[dim]` or `[heads, dim]`. Any dtype
            works, but `scale` needs `float8_e4m3fn`, `float8_e5m2` or the `fnuz` form of either.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        src: `[tokens, *row]` in the dtype of the cache's values, or with `scale` in float16, bfloat16 or float32. It
            may have more rows than there are slots; the rest are ignored.
        paged: whether the cache's first two dimensions together count the slots.
        scale: a positive float, or a tensor `[]`, `[1]` or `[heads]` in float16, bfloat16 or float32 on the cache's
            device. A CUDA graph reads a tensor's current values at each replay, but keeps the float that it captured.
        skip_slot: a reserved slot that is never written.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for. Under `torch.compile`, use this instead of
            viewing the cache as fp8, since a write through such a view may copy the cache.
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
    """Write keys and values to the same slots of two caches, as two calls of `scatter` would, but in one launch.

    Keys and values may differ in shape and dtype. The caches may be two disjoint views of one buffer, though
    `torch.compile` may then copy that buffer.

    Args:
        k_cache: `[slots, *k_row]`, or `[pages, page_size, *k_row]` if `paged`, like `cache` in `scatter`.
        v_cache: `[slots, *v_row]` or `[pages, page_size, *v_row]`, with the same slots as `k_cache`.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        k: `[tokens, *k_row]` in the dtype of its cache's values, or with a scale in float16, bfloat16 or float32. Rows
            beyond the number of slots are ignored.
        v: `[tokens, *v_row]`, with the same rules as `k`.
        paged: whether each cache's first two dimensions together count the slots.
        k_scale: what to divide the keys by, for an fp8 cache. A positive float, or a tensor `[]`, `[1]` or `[heads]`,
            as in `scatter`.
        v_scale: the same for the values: a positive float, or a tensor `[]`, `[1]` or `[heads]`.
        skip_slot: a reserved slot that is never written.
        cache_dtype: the fp8 dtype that the bytes of uint8 caches stand for. It applies to both caches.
        backend: `"auto"`, `"triton"` or `"torch"`.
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
    """Write MLA rows: `scatter` of `latent` and `rope` side by side, without concatenating them first.

    With one head, the cache and each source may have or omit the head dimension, independently of each other. For rows
    that carry their own scales, use `scatter_mla_fp8`.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`, as in `scatter`. A row's last dimension is
            `latent_dim + rope_dim`.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        latent: `[tokens, latent_dim]` or `[tokens, heads, latent_dim]` in the dtype of the cache's values, or with
            `scale` in float16, bfloat16 or float32. Rows beyond the number of slots are ignored.
        rope: `[tokens, rope_dim]` or `[tokens, heads, rope_dim]`, with the same rules as `latent`.
        paged: whether the cache's first two dimensions together count the slots.
        scale: what to divide both parts by, for an fp8 cache. A positive float, or a tensor `[]`, `[1]` or `[heads]`,
            as in `scatter`.
        skip_slot: a reserved slot that is never written.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    scatter_mla_op(cache, slots, latent, rope, paged, scale, skip_slot, cache_dtype, backend)
