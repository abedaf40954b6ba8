"""Drop-in replacements for FlashMLA's attention functions, with vLLM's parameters, which extend DeepSeek's.

They use the `"auto"` back end. Calls with `indices` run the kernels of `sparse_attention`, and others those of
`paged_attention`, with the same launches and scratch memory. Any number of heads and of indices works, and no schedule
is needed. There is no gradient, so `backward` through a new result raises an error.

As in FlashMLA, `lse` and `max_logits` leave out the sink. A query with nothing to attend to gives zeros, an `lse` of
+inf and a `max_logits` of -inf.

FlashMLA rounds the float32 scales of `"v32"` rows before it uses them, and these functions do not. The two agree best
when the scales are powers of two.
"""

from typing import Any

import torch

from ._mla import CURRENT_FORMATS, FlashMLASchedMeta, decode, prefill

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Return a placeholder for FlashMLA's schedule, which these kernels do not need.

    Args:
        *args: ignored.
        **kwargs: ignored.

    Returns:
        tile_scheduler_metadata: a placeholder. Never pass it to FlashMLA's own kernels.
        num_splits: always None.
    """
    return FlashMLASchedMeta(), None


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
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
        out: `[queries, heads, 512]` in q's dtype, to hold the output.

    Returns:
        out: `[queries, heads, 512]` in q's dtype.
        max_logits: float32 `[queries, heads]`, each query's largest logit.
        lse: float32 `[queries, heads]`, the natural log-sum-exp.
    """
    return prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out, False)


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute MLA attention over a paged cache, as in decode.

    Without `indices`, each request attends to its whole context, in a cache of q's dtype. `attn_sink`, `topk_length`
    and the `extra_` arguments must then be None.

    With `indices`, each query attends to those slots of a quantised cache. The width of a row gives its format. Other
    widths, such as 352, are refused.

    | bytes in a row | format |
    | --- | --- |
    | 656 | `"v32"` |
    | 584 | `"v4"` |
    | 528 | `"v41"` |
    | 288 | `"v41_fp4"` |

    If the first two axes of q, the indices or `out` cannot be flattened into a view, that tensor goes through a copy.

    Args:
        q: `[batch, seq, heads, dim]`, in float16, bfloat16 or float32, with a dim from 512 to 576. With `indices` it
            must be bfloat16 with a dim of 512, or 576 to read the rope values of `"v32"` too.
        k_cache: `[pages, page_size, kv_heads, dim]` in q's dtype. With `indices`, `[pages, page_size, 1, bytes]` in
            uint8, int8 or float8_e4m3fn. The first 512 elements of each key are its value.
        block_table: `[batch, pages]`, int32 or int64, each request's pages in order. It is ignored with `indices`.
        cache_seqlens: `[batch]`, int32 or int64, each request's context length. It is ignored with `indices`.
        head_dim_v: must be 512.
        tile_scheduler_metadata: ignored.
        num_splits: ignored.
        softmax_scale: the factor on `q . k`. The default is `dim ** -0.5`.
        causal: whether to hide the keys after each query. It must be False with `indices`.
        is_fp8_kvcache: must be True with `indices`, and False without them.
        indices: `[batch, seq, topk]`, int32 or int64, each query's slots. One that is negative or past the end is
            padding.
        attn_sink: `[heads]` floats, an unscaled logit for each head that joins the softmax denominator.
        extra_k_cache: `[extra_pages, extra_page_size, 1, bytes]`, a second quantised cache whose chosen keys join the
            same softmax. Its own width gives its format.
        extra_indices_in_kvcache: `[batch, seq, extra_topk]`, like `indices` but for `extra_k_cache`.
        topk_length: `[batch]`, int32 or int64. The queries of request b use only their first `topk_length[b]` indices.
        extra_topk_length: `[batch]`, like `topk_length` but for `extra_indices_in_kvcache`.
        out: `[batch, seq, heads, 512]` in q's dtype, to hold the output.
        enable_batch_invariant: whether to give a query the same bits in any batch. Small batches then take longer.

    Returns:
        out: `[batch, seq, heads, 512]` in q's dtype.
        lse: float32 `[batch, heads, seq]`, the natural log-sum-exp.
    """
    return decode(
        q, k_cache, block_table, cache_seqlens, CURRENT_FORMATS, head_dim_v, softmax_scale, causal, is_fp8_kvcache,
        indices, attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length, out,
        enable_batch_invariant,
    )  # fmt: skip
