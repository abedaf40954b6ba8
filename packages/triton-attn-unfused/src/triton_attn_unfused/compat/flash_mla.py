"""FlashMLA's attention, in vLLM's form, which extends DeepSeek's. It runs on the `auto` back end.

As in FlashMLA, `lse` and `max_logits` leave out the sink. A query with nothing to attend gives zeros, an `lse` of
+inf and a `max_logits` of -inf.
"""

from typing import Any

import torch

from ._mla import FlashMLASchedMeta, by_width, decode, prefill

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMATS = by_width("v32", "v4", "v41", "v41_fp4")


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """A stand-in for the schedule, which these kernels do not need."""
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
    """Attend to `kv` `[slots, 1, dim]` at `indices` `[queries, 1, topk]`. Return `out`, `max_logits` and `lse`."""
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
    """Attend with `q` `[batch, seq, heads, dim]`. Return `out`, and `lse` `[batch, heads, seq]`.

    With `indices` `[batch, seq, topk]` it reads those slots of a quantised cache, whose width gives its format: 656 is
    `"v32"`, 584 `"v4"`, 528 `"v41"` and 288 `"v41_fp4"`. Without them it reads each request's `cache_seqlens` positions
    through `block_table`, from a cache in q's dtype.
    """
    return decode(
        q, k_cache, block_table, cache_seqlens, _FORMATS, head_dim_v, softmax_scale, causal, is_fp8_kvcache, indices,
        attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length, out, enable_batch_invariant,
    )  # fmt: skip
