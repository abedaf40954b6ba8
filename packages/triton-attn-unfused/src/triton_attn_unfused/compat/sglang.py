"""Drop-in replacements for FlashMLA's attention functions, with the parameters that SGLang gives them.

What `compat.flash_mla` says of results, launches and gradients holds here too.
"""

import torch

from .._checks import refuse_given
from .._runtime.checks import check_bool, check_int, check_tensor
from ._mla import CURRENT_FORMATS, FlashMLASchedMeta, by_width, decode, prefill

__all__ = [
    "SPLIT_KV_MIN_TOPK",
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

SPLIT_KV_MIN_TOPK = 641  # SGLang reads this to know which calls fill a schedule. None does here

_NAMED_FORMATS = {"V32": by_width("v32"), "V32_NO_ROPE": by_width("v32_no_rope")}
_V32_FORMATS = by_width("v32", "v32_no_rope")
_LEGACY_FORMATS = by_width("v32", "v4", "v41_split", "v41_fp4_split")
_SCHEDULE_WIDTH = 8


def get_mla_metadata(
    cache_seqlens: torch.Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[torch.Tensor | FlashMLASchedMeta, torch.Tensor | None]:
    """Return placeholders for FlashMLA's schedule, which these kernels do not need.

    Never pass them to FlashMLA's own kernels.

    Args:
        cache_seqlens: `[batch]`, or None. Only its length and device are used.
        num_q_tokens_per_head_k: ignored.
        num_heads_k: ignored.
        num_heads_q: ignored.
        is_fp8_kvcache: ignored.
        topk: ignored.

    Returns:
        tile_scheduler_metadata: int32 zeros `[1, 8]`, or a `FlashMLASchedMeta` if `cache_seqlens` is None.
        num_splits: int32 zeros `[batch + 1]`, or None if `cache_seqlens` is None.
    """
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
    """Compute sparse MLA attention over unquantised keys, as in prefill.

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32, with a dim from 512 to 576.
        kv: `[slots, 1, dim]` in q's dtype. The first 512 elements of each key are its value.
        indices: `[queries, 1, topk]`, int32 or int64, each query's slots. One that is negative or past the end is
            padding.
        sm_scale: the factor on `q . k`.
        d_v: must be 512.
        attn_sink: `[heads]` floats, an unscaled logit for each head that joins the softmax denominator.
        topk_length: `[queries]`, int32 or int64. Query n uses only its first `topk_length[n]` indices.
        use_legacy: whether `max_logits` and `lse` are in base 2, that is, multiplied by `log2(e)`.

    Returns:
        out: `[queries, heads, 512]` in q's dtype.
        max_logits: float32 `[queries, heads]`, each query's largest logit.
        lse: float32 `[queries, heads]`, the log-sum-exp.
    """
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
    """Compute MLA attention over a paged cache, as `compat.flash_mla.flash_mla_with_kvcache` does.

    With `indices`, the width of a cache's rows gives their format. The first line of this table that fits the call
    applies. A width that it does not list is refused.

    | the call has | 656 bytes | 584 bytes | 528 bytes | 288 bytes |
    | --- | --- | --- | --- | --- |
    | `kv_format="V32"` | `"v32"` | | | |
    | `kv_format="V32_NO_ROPE"` | | | `"v32_no_rope"` | |
    | a tensor as `tile_scheduler_metadata` | `"v32"` | | `"v32_no_rope"` | |
    | `use_legacy=True` | `"v32"` | `"v4"` | `"v41_split"` | `"v41_fp4_split"` |
    | `use_legacy=False` | `"v32"` | `"v4"` | `"v41"` | `"v41_fp4"` |

    Args:
        q: `[batch, seq, heads, dim]`, with the dtypes and dims of `compat.flash_mla`.
        k_cache: `[pages, page_size, kv_heads, dim]` in q's dtype. With `indices`, `[pages, page_size, 1, bytes]` in
            uint8, int8 or float8_e4m3fn.
        block_table: `[batch, pages]`, int32 or int64, each request's pages in order. It is ignored with `indices`.
        cache_seqlens: `[batch]`, int32 or int64, each request's context length. It is ignored with `indices`.
        head_dim_v: must be 512.
        tile_scheduler_metadata: a `FlashMLASchedMeta`, or a tensor of any shape. Only its type matters, as above.
        num_splits: None, or a tensor of any shape. It is ignored.
        softmax_scale: the factor on `q . k`. The default is `dim ** -0.5`.
        causal: whether to hide the keys after each query. It must be False with `indices`.
        descale_q: must be None, because fp8 queries are not supported. A tensor of any shape is refused.
        descale_k: must be None too. A tensor of any shape is refused.
        is_fp8_kvcache: must be True with `indices`, and False without them.
        indices: `[batch, seq, topk]`, int32 or int64, as in `compat.flash_mla`.
        attn_sink: `[heads]` floats, as in `compat.flash_mla`.
        extra_k_cache: `[extra_pages, extra_page_size, 1, bytes]`, a second quantised cache, as in `compat.flash_mla`.
        extra_indices_in_kvcache: `[batch, seq, extra_topk]`, like `indices` but for `extra_k_cache`.
        topk_length: `[batch]`, int32 or int64, as in `compat.flash_mla`.
        extra_topk_length: `[batch]`, like `topk_length` but for `extra_indices_in_kvcache`.
        kv_format: None, `"V32"` or `"V32_NO_ROPE"`, as in the table.
        use_legacy: whether DeepSeek-V4.1's rows are in the split formats, as in the table. It does not affect `lse`.
        heads_per_group: must be 0, because token packing is not supported.

    Returns:
        out: `[batch, seq, heads, 512]` in q's dtype.
        lse: float32 `[batch, heads, seq]`, the natural log-sum-exp.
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
        formats = _LEGACY_FORMATS if use_legacy else CURRENT_FORMATS
    return decode(
        q, k_cache, block_table, cache_seqlens, formats, head_dim_v, softmax_scale, causal, is_fp8_kvcache, indices,
        attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length,
    )  # fmt: skip
