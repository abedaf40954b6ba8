"""vLLM's names for the writes to a paged cache, on the `auto` back end."""

import torch

from .._mla_fp8 import scatter_mla_fp8
from .._runtime.checks import check_bool, check_tensor
from .._runtime.compat import engine_fp8_dtype, renaming
from .._runtime.row_formats import FORMATS, LATENT_DIM
from .._scatter import scatter_kv, scatter_mla

__all__ = ["concat_and_cache_mla", "reshape_and_cache_flash"]


def _width(tensor: object) -> int | None:
    return tensor.shape[-1] if isinstance(tensor, torch.Tensor) and tensor.ndim else None


def _fp8_dtype(kv_cache_dtype: str, cache: torch.Tensor, *other_names: str) -> torch.dtype | None:
    """The fp8 format that vLLM's name stands for, or None for a cache that is not quantised."""
    if not isinstance(kv_cache_dtype, str):
        raise TypeError(f"kv_cache_dtype must be a str, got {type(kv_cache_dtype).__name__}")
    if kv_cache_dtype == "auto":
        return None
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return engine_fp8_dtype(cache)
    if kv_cache_dtype == "fp8_e5m2":
        return torch.float8_e5m2
    if kv_cache_dtype not in ("float16", "bfloat16"):
        names = ", ".join(map(repr, ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", *other_names)))
        raise ValueError(f"kv_cache_dtype must be one of {names}, got {kv_cache_dtype!r}")
    if isinstance(cache, torch.Tensor) and cache.dtype != getattr(torch, kv_cache_dtype):
        raise TypeError(f"kv_cache_dtype must describe the cache of {cache.dtype}, got {kv_cache_dtype!r}")
    return None


@renaming(k="key", v="value", k_cache="key_cache", v_cache="value_cache", slots="slot_mapping")
def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
) -> None:
    """Write to caches `[blocks, block_size, heads, dim]`. The scales count only for an fp8 cache."""
    fp8 = _fp8_dtype(kv_cache_dtype, key_cache)
    if fp8 is None:
        k_scale = v_scale = None
    scatter_kv(
        key_cache, value_cache, slot_mapping, key, value, paged=True, k_scale=k_scale, v_scale=v_scale, cache_dtype=fp8
    )


@renaming(latent="kv_c", rope="k_pe", cache="kv_cache", slots="slot_mapping")
def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor | None,
    skip_scale: bool = False,
) -> None:
    """Write to an MLA cache `[blocks, block_size, dim]`.

    `scale` counts only for an fp8 cache other than `"fp8_ds_mla"`, and is taken to be 1 with `skip_scale`.
    `"fp8_ds_mla"` takes rows of 656 bytes, or of 528 if `k_pe` is empty.
    """
    check_bool("skip_scale", skip_scale)
    if kv_cache_dtype == "fp8_ds_mla":
        if _width(kv_c) != LATENT_DIM:
            check_tensor("kv_c", kv_c, ["tokens", LATENT_DIM])
        is_short = _width(k_pe) == 0 and _width(kv_cache) == FORMATS["v32_no_rope"].row_bytes
        format = "v32_no_rope" if is_short else "v32"
        scatter_mla_fp8(kv_cache, slot_mapping, kv_c, k_pe, paged=True, format=format, ue8m0=True, min_scale=1e-4)
        return
    fp8 = _fp8_dtype(kv_cache_dtype, kv_cache, "fp8_ds_mla")
    divisor = None if fp8 is None else 1.0 if skip_scale else scale
    scatter_mla(kv_cache, slot_mapping, kv_c, k_pe, paged=True, scale=divisor, cache_dtype=fp8)
