"""vLLM's names for `quantize_store` and `gather`, on the `auto` back end."""

import torch

from .._gather import gather
from .._layout import KEY_DTYPES, SCALE_BYTES
from .._quantize import quantize_store
from .._runtime.checks import check_int, check_tensor, check_writable
from .._runtime.compat import engine_fp8_dtype, renaming


@renaming(cache="kv_cache", slots="slot_mapping", keys="k")
def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    kv_cache_dtype: str | None,
) -> None:
    """Quantise keys into their slots. `kv_cache_dtype` is the scales' format: `"ue8m0"`, or else plain float32.

    `"mxfp8"`, which has four one-byte scales for a key, is refused.
    """
    if type(quant_block_size) is not int:
        check_int("quant_block_size", quant_block_size)
    if not (kv_cache_dtype is None or isinstance(kv_cache_dtype, str)):
        raise TypeError(f"kv_cache_dtype must be a str, got {type(kv_cache_dtype).__name__}")
    if kv_cache_dtype == "mxfp8":
        raise ValueError("kv_cache_dtype must name a format with one float32 scale for a key, got 'mxfp8'")
    if isinstance(k, torch.Tensor) and k.ndim == 2 and k.shape[1] != quant_block_size:
        raise ValueError(
            f"quant_block_size must be k's width, {k.shape[1]}, for one scale a key, got {quant_block_size}"
        )
    quantize_store(kv_cache, slot_mapping, k, ue8m0=kv_cache_dtype == "ue8m0", dtype=engine_fp8_dtype(kv_cache))


@renaming(cache="kv_cache", page_table="block_table", cu_seqlens="cu_seq_lens")
def cp_gather_indexer_k_quant_cache(
    kv_cache: torch.Tensor,
    dst_k: torch.Tensor,
    dst_scale: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
) -> None:
    """Gather a batch's keys into `dst_k`, and its scales into `dst_scale`: uint8 `[tokens, 4]`, or float32."""
    check_tensor("kv_cache", kv_cache)
    check_tensor("dst_k", dst_k, ["tokens", "head_dim"], dtypes=[*KEY_DTYPES, torch.uint8], device=kv_cache.device)
    tokens, head_dim = dst_k.shape
    check_tensor("dst_scale", dst_scale, dtypes=[torch.uint8, torch.float32], device=kv_cache.device)
    as_bytes = dst_scale.dtype == torch.uint8
    check_tensor("dst_scale", dst_scale, *([[tokens, SCALE_BYTES]] if as_bytes else [[tokens], [tokens, 1]]))
    check_writable("dst_k", dst_k)
    check_writable("dst_scale", dst_scale)

    # torch.compile cannot follow a write through a view of another dtype, and not all bytes have such a view.
    in_place = not torch.compiler.is_compiling() and tokens and (not as_bytes or _has_float_view(dst_scale))
    out = (dst_k.view(torch.float8_e4m3fn), dst_scale.view(torch.float32).flatten()) if in_place else None
    keys, scales = gather(kv_cache, block_table, tokens, cu_seqlens=cu_seq_lens, head_dim=head_dim, out=out)
    if not in_place:
        dst_k.copy_(keys.view(dst_k.dtype))
        dst_scale.copy_(scales.view(dst_scale.dtype).view(dst_scale.shape))


def _has_float_view(scale_bytes: torch.Tensor) -> bool:
    return scale_bytes.stride(1) == 1 and not (scale_bytes.stride(0) | int(scale_bytes.storage_offset())) % SCALE_BYTES
