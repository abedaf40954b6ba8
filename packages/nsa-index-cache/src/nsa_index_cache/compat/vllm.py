"""vLLM's names for `quantize_store`, `gather`, `packed_scores` and `scores`, on the `auto` back end."""

import torch

from .._gather import gather
from .._layout import KEY_DTYPES, SCALE_BYTES
from .._quantize import quantize_store
from .._runtime.checks import check_dtype, check_int, check_tensor, check_writable
from .._runtime.compat import engine_fp8_dtype, renaming
from .._runtime.torch_functions import bits, find_owners
from ._logits import empty_schedule, packed_logits, paged_logits, values_and_scales

__all__ = [
    "cp_gather_indexer_k_quant_cache",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
    "indexer_k_quant_and_cache",
]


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
    """Gather a batch's keys into `dst_k`, and its scales into `dst_scale`: uint8 `[tokens, 4]`, or float32.

    Rows that are in no request stay as they are.
    """
    check_tensor("kv_cache", kv_cache)
    check_tensor("dst_k", dst_k, ["tokens", "head_dim"], dtypes=[*KEY_DTYPES, torch.uint8], device=kv_cache.device)
    tokens, head_dim = dst_k.shape
    check_tensor("dst_scale", dst_scale, dtypes=[torch.uint8, torch.float32], device=kv_cache.device)
    as_bytes = dst_scale.dtype == torch.uint8
    check_tensor("dst_scale", dst_scale, *([[tokens, SCALE_BYTES]] if as_bytes else [[tokens], [tokens, 1]]))
    check_writable("dst_k", dst_k)
    check_writable("dst_scale", dst_scale)

    # torch.compile cannot follow a write through a view of another dtype, and not all bytes have such a view.
    if not torch.compiler.is_compiling() and tokens and (not as_bytes or _has_float_view(dst_scale)):
        out = dst_k.view(torch.float8_e4m3fn), dst_scale.view(torch.float32).flatten()
        gather(kv_cache, block_table, tokens, cu_seqlens=cu_seq_lens, head_dim=head_dim, fill=False, out=out)
        return
    gathered = gather(kv_cache, block_table, tokens, cu_seqlens=cu_seq_lens, head_dim=head_dim)
    in_request = find_owners(cu_seq_lens, tokens)[0] >= 0
    for dst, part in zip((dst_k, dst_scale), gathered, strict=True):
        new, written = part.view(dst.dtype).view(dst.shape), in_request if dst.ndim == 1 else in_request[:, None]
        dst.copy_(torch.where(written, bits(new), bits(dst)).view(dst.dtype))


def _has_float_view(scale_bytes: torch.Tensor) -> bool:
    return scale_bytes.stride(1) == 1 and not (scale_bytes.stride(0) | int(scale_bytes.storage_offset())) % SCALE_BYTES


def _fp8_values(q: object, logits_dtype: torch.dtype) -> torch.Tensor:
    check_dtype("logits_dtype", logits_dtype, [torch.float32])
    values, scales = values_and_scales("q", q)
    if scales is not None:
        raise ValueError(f"q[1] must be None, since MX scales and fp4 are not supported, got {type(scales).__name__}")
    check_tensor("q[0]", values, dtypes=KEY_DTYPES)
    return values


@renaming(keys="kv[0]", scales="kv[1]", starts="cu_seqlen_ks", ends="cu_seqlen_ke", max_len="max_seqlen_k")
def fp8_fp4_mqa_logits(
    q: tuple[torch.Tensor, torch.Tensor | None],
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seqlen_ks: torch.Tensor,
    cu_seqlen_ke: torch.Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Return `[queries, max_seqlen_k]`: each query's scores of unpaged keys from its start, then unspecified values.

    It takes fp8 with float32 key scales. The result's rows are a multiple of 1,024 bytes apart.
    """
    check_int("max_seqlen_k", max_seqlen_k, 0)
    return packed_logits(_fp8_values(q, logits_dtype), kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k, False)


@renaming(cache="kv_cache", page_table="block_tables", max_len="max_model_len")
def fp8_fp4_paged_mqa_logits(
    q: tuple[torch.Tensor, torch.Tensor | None],
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_tables: torch.Tensor,
    schedule_metadata: torch.Tensor | None,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`deep_gemm.fp8_paged_mqa_logits` without `clean_logits`. It takes fp8 with float32 key scales."""
    values = _fp8_values(q, logits_dtype)
    return paged_logits(values, kv_cache, weights, context_lens, block_tables, max_model_len, False, indices)


@renaming(page_size="block_size")
def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_size: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Return int32 zeros `[num_sms + 1, 2]`, for `fp8_fp4_paged_mqa_logits` here. DeepGEMM cannot use them."""
    return empty_schedule(context_lens, block_size, num_sms, indices)
