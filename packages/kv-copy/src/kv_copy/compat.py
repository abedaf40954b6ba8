"""Other projects' names for these operations, with their parameter names, on the `auto` back end."""

import torch

from ._mla_fp8 import scatter_mla_fp8
from ._runtime.checks import FLOAT_DTYPES, check_bool, check_tensor
from ._runtime.compat import engine_fp8_dtype, renaming
from ._scatter import scatter, scatter_kv, scatter_mla

__all__ = ["concat_and_cache_mla", "copy_kv_cache_to_dest", "destindex_copy_kv", "reshape_and_cache_flash"]


@renaming(cache="out", slots="dest_index_ptr", src="k_ptr")
def copy_kv_cache_to_dest(k_ptr: torch.Tensor, dest_index_ptr: torch.Tensor, out: torch.Tensor) -> None:
    """ColossalAI's `out[dest_index_ptr] = k_ptr`. A source of another float dtype is cast first, into a temporary."""
    check_tensor("k_ptr", k_ptr)
    check_tensor("out", out)
    if k_ptr.dtype != out.dtype and k_ptr.dtype in FLOAT_DTYPES and out.dtype in FLOAT_DTYPES:
        k_ptr = k_ptr.detach().to(out.dtype)
    scatter(out, dest_index_ptr, k_ptr)


@renaming(cache="Out", slots="DestLoc", src="K")
def destindex_copy_kv(K: torch.Tensor, DestLoc: torch.Tensor, Out: torch.Tensor) -> None:
    """LightLLM's `Out[DestLoc] = K`."""
    scatter(Out, DestLoc, K)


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
    """vLLM's write to caches `[blocks, block_size, heads, dim]`. The scales count only for an fp8 cache."""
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
    """vLLM's write to an MLA cache `[blocks, block_size, dim]`.

    `scale` counts only for an fp8 cache other than `"fp8_ds_mla"`, and is taken to be 1 with `skip_scale`.
    """
    check_bool("skip_scale", skip_scale)
    if kv_cache_dtype == "fp8_ds_mla":
        scatter_mla_fp8(kv_cache, slot_mapping, kv_c, k_pe, paged=True, ue8m0=True)  # its readers need powers of two
        return
    fp8 = _fp8_dtype(kv_cache_dtype, kv_cache, "fp8_ds_mla")
    divisor = None if fp8 is None else 1.0 if skip_scale else scale
    scatter_mla(kv_cache, slot_mapping, kv_c, k_pe, paged=True, scale=divisor, cache_dtype=fp8)
