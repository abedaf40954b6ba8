"""Drop-in replacements for vLLM's functions that write, read and score index keys.

The originals are in `vllm._custom_ops` and `vllm.utils.deep_gemm`. The two functions for logits work as those of
`compat.deep_gemm` do, and their results also have rows a multiple of 1,024 bytes apart. They take only fp8 queries and
keys, with one float32 scale for each key. They refuse fp4, MX scales and logits other than float32.
"""

import torch

from .._gather import gather
from .._pages import KEY_DTYPES, SCALE_BYTES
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
    """Quantise keys and write them with their scales to their slots, with `quantize_store`.

    The keys are stored as `float8_e4m3fn`, or as `float8_e4m3fnuz` on AMD's gfx94x.

    Args:
        k: float16, bfloat16 or float32 `[tokens, head_dim]`, with exactly one row for each slot.
        kv_cache: uint8 `[blocks, block_size, head_dim + 4]`, or the same bytes in another shape that `store` takes.
        slot_mapping: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        quant_block_size: how many values share a scale. It must equal `head_dim`.
        kv_cache_dtype: the scales' format. `"ue8m0"` rounds each float32 scale up to a power of two. `"mxfp8"`, which
            vLLM uses on Blackwell and which has four one-byte scales for each key, is refused. Any other string, or
            None, leaves the scales unrounded.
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
    """Read a batch's keys and scales from their pages into two packed buffers, with `gather`.

    Rows that belong to no request stay as they are. Unlike in vLLM, a request that ends past the buffers is skipped
    entirely. The call takes temporary tensors and several more launches under `torch.compile`, or if a uint8
    `dst_scale` has rows that are not contiguous and 4-byte aligned.

    Args:
        kv_cache: uint8 `[blocks, block_size, head_dim + 4]`, or the same bytes in another shape that `store` takes.
        dst_k: uint8, `float8_e4m3fn` or `float8_e4m3fnuz` `[tokens, head_dim]`, to hold the keys.
        dst_scale: uint8 `[tokens, 4]`, or float32 `[tokens]` or `[tokens, 1]`, to hold the scales.
        block_table: int32 or int64 `[requests, blocks]`. A block that is negative or past the end gives zeros.
        cu_seq_lens: int32 or int64 `[requests + 1]`. Request r fills the rows `cu_seq_lens[r]:cu_seq_lens[r + 1]`.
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
    """Score each query against a range of unpaged fp8 keys, with `packed_scores`.

    Args:
        q: a pair: the queries, `float8_e4m3fn` or `float8_e4m3fnuz` `[queries, heads, head_dim]`, and None.
        kv: a pair: the keys, `[tokens, head_dim]` in the queries' dtype, and their scales, float32 `[tokens]` or
            `[tokens, 1]`.
        weights: float32 `[queries, heads]`, each head's weight in the sum.
        cu_seqlen_ks: int32 or int64 `[queries]`, the index of each query's first key.
        cu_seqlen_ke: int32 or int64 `[queries]`, the index after each query's last key.
        max_seqlen_k: how many columns the result has. They begin at each query's first key, and those beyond its last
            key are unspecified.
        logits_dtype: it must be float32.

    Returns:
        The scores, float32 `[queries, max_seqlen_k]`.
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
    """Score each request's `next_n` queries against its paged fp8 keys.

    This is `compat.deep_gemm.fp8_paged_mqa_logits` with `clean_logits=False`, and may copy its inputs in the same case.

    Args:
        q: a pair: the queries, `float8_e4m3fn` or `float8_e4m3fnuz` `[batch, next_n, heads, head_dim]`, and None.
        kv_cache: uint8 `[blocks, block_size, 1, head_dim + 4]`, or the same bytes in another shape that `store` takes.
        weights: float32 `[batch * next_n, heads]`, each head's weight in the sum.
        context_lens: int32 or int64 `[batch, next_n]`, how many positions each query may see.
        block_tables: int32 or int64 `[batch, blocks]`, the page table.
        schedule_metadata: ignored. It may be None, or a tensor of any shape.
        max_model_len: how many positions the result has. Those from a query's length onwards are unspecified.
        logits_dtype: it must be float32.
        indices: int32 or int64 `[batch]`. It is a hint for DeepGEMM's schedule, and does not change the result.

    Returns:
        The scores, float32 `[batch * next_n, max_model_len]`.
    """
    values = _fp8_values(q, logits_dtype)
    return paged_logits(values, kv_cache, weights, context_lens, block_tables, max_model_len, False, indices)


@renaming(page_size="block_size")
def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_size: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a placeholder for DeepGEMM's schedule, which `fp8_fp4_paged_mqa_logits` here does not need.

    **Never pass the result to DeepGEMM's own kernel.** This function compiles no kernel, so `precompile` refuses it.

    Args:
        context_lens: int32 or int64 `[batch, next_n]` or `[batch]`. The result is on its device.
        block_size: the page size. It does not change the result.
        num_sms: how many multiprocessors the GPU has.
        indices: int32 or int64 `[batch]`. It does not change the result.

    Returns:
        Zeros in the shape of DeepGEMM's schedule, int32 `[num_sms + 1, 2]`.
    """
    return empty_schedule(context_lens, block_size, num_sms, indices)
