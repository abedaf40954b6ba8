"""Drop-in replacements for the functions in `vllm._custom_ops` that write to a paged KV cache."""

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
    """Write keys and values to their slots of two paged caches, with `scatter_kv`.

    Args:
        key: `[tokens, heads, dim]` in its cache's dtype, or in float16, bfloat16 or float32 if it is to be quantised.
            Rows beyond the number of slots are ignored.
        value: `[tokens, heads, v_dim]`, with the same rules as `key`.
        key_cache: `[blocks, block_size, heads, dim]`. A quantised cache is uint8 or has its fp8 dtype. Pass a
            head-major cache as a transposed view. A 5-D cache is refused.
        value_cache: `[blocks, block_size, heads, v_dim]`, with the same rules as `key_cache`.
        slot_mapping: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        kv_cache_dtype: `"auto"`, `"float16"` or `"bfloat16"` to copy the rows, or `"fp8"`, `"fp8_e4m3"` or `"fp8_e5m2"`
            to quantise them. Use `"auto"` for rows that are already fp8. In a uint8 cache, `"fp8"` and `"fp8_e4m3"`
            mean `float8_e4m3fn`, or `float8_e4m3fnuz` on AMD's gfx94x.
        k_scale: float32 `[]`, `[1]` or `[heads]`, which divides the keys. It is ignored unless they are quantised.
        v_scale: float32 `[]`, `[1]` or `[heads]`, the same for the values.
    """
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
    """Write each token's latent and rope values side by side to its slot of a paged MLA cache.

    With `"fp8_ds_mla"` this is `scatter_mla_fp8` with `ue8m0=True` and `min_scale=1e-4`, which gives vLLM's bytes. Rows
    of 656 bytes are written as `"v32"`. Rows of 528 bytes need a `k_pe` with no columns, and are written as
    `"v32_no_rope"`. With any other `kv_cache_dtype` this is `scatter_mla`.

    Args:
        kv_c: `[tokens, latent_dim]` in the cache's dtype, or in float16, bfloat16 or float32 if it is to be quantised.
            `"fp8_ds_mla"` needs a `latent_dim` of 512. Rows beyond the number of slots are ignored.
        k_pe: `[tokens, rope_dim]`, with the same dtypes as `kv_c`. `"fp8_ds_mla"` needs a `rope_dim` of 64 or 0.
        kv_cache: `[blocks, block_size, latent_dim + rope_dim]`, or for `"fp8_ds_mla"` `[blocks, block_size, bytes]`. A
            quantised cache is uint8 or has its fp8 dtype.
        slot_mapping: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        kv_cache_dtype: `"fp8_ds_mla"`, or any name that `reshape_and_cache_flash` takes.
        scale: float32 `[]` or `[1]`, which divides the rows. Only `"fp8"`, `"fp8_e4m3"` and `"fp8_e5m2"` use it.
        skip_scale: whether to use 1 in place of `scale`.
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
