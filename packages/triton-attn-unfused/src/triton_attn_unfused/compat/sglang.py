"""FlashMLA's attention in SGLang's form, on the `auto` back end. `flash_mla` describes the results."""

import torch

from .._runtime.checks import check_bool, check_int, check_tensor
from ._mla import FlashMLASchedMeta, by_width, decode, prefill
from ._shapes import refuse_given

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

SPLIT_KV_MIN_TOPK = 641  # SGLang reads this to know which calls fill a schedule. None does here

_NAMED_FORMATS = {"V32": by_width("v32"), "V32_NO_ROPE": by_width("v32_no_rope")}
_V32_FORMATS = by_width("v32", "v32_no_rope")
_LEGACY_FORMATS = by_width("v32", "v4", "v41_split", "v41_fp4_split")
_CURRENT_FORMATS = by_width("v32", "v4", "v41", "v41_fp4")
_SCHEDULE_WIDTH = 8


def get_mla_metadata(
    cache_seqlens: torch.Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[torch.Tensor | FlashMLASchedMeta, torch.Tensor | None]:
    """Stand-ins for the schedule, which these kernels do not need. Given lengths, they are two tensors of zeros."""
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    check_tensor("cache_seqlens", cache_seqlens, ["batch"])
    zeros = cache_seqlens.new_zeros(_SCHEDULE_WIDTH + cache_seqlens.shape[0] + 1, dtype=torch.int32)
    return zeros[None, :_SCHEDULE_WIDTH], zeros[_SCHEDULE_WIDTH:]


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return `out`, `max_logits` and `lse`. With `use_legacy` the last two are in base 2."""
    check_bool("use_legacy", use_legacy)
    return prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, None, use_legacy)


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: torch.Tensor | FlashMLASchedMeta,
    num_splits: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `out`, and the natural `lse` `[batch, heads, seq]`. fp8 queries and token packing are refused.

    Rows of 528 bytes are `"v32_no_rope"` if `kv_format` is `"V32_NO_ROPE"` or the schedule is a tensor. Otherwise
    rows of 528 and 288 bytes are V4.1's: split with `use_legacy`, and interleaved without.
    """
    check_bool("use_legacy", use_legacy)
    if heads_per_group != 0:
        check_int("heads_per_group", heads_per_group, 0, 0)
    refuse_given("since fp8 queries are not supported", descale_q=descale_q, descale_k=descale_k)
    if kv_format is not None:
        if not isinstance(kv_format, str) or kv_format not in _NAMED_FORMATS:
            raise ValueError(f"kv_format must be None, 'V32' or 'V32_NO_ROPE', got {kv_format!r}")
        formats = _NAMED_FORMATS[kv_format]
    elif isinstance(tile_scheduler_metadata, torch.Tensor):
        formats = _V32_FORMATS
    else:
        formats = _LEGACY_FORMATS if use_legacy else _CURRENT_FORMATS
    return decode(
        q, k_cache, block_table, cache_seqlens, formats, head_dim_v, softmax_scale, causal, is_fp8_kvcache, indices,
        attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length,
    )  # fmt: skip
