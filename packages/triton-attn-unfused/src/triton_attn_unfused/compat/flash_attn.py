"""Drop-in replacements for two functions of flash-attn 2.8, for inference only.

They use the `"auto"` back end and the kernels of `paged_attention`, with its launches and scratch memory. The caches
must be in q's dtype, and any page size works. There is no gradient, so `backward` through a result raises an error.

As in flash-attn, `causal` and `window_size` line the last query up with the last key, and a query with nothing to
attend to gives zeros and a log-sum-exp of +inf. With both `causal` and ALiBi, flash-attn shifts each log-sum-exp by
`slope * position`. These functions do not.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from .._checks import refuse_given
from .._flash_attn import MAX_LOOKAHEAD, flash_attn_appending_op, flash_attn_op
from .._runtime.checks import INDEX_DTYPES, INT32_MAX, check_bool, check_dtype, check_float, check_int, check_tensor
from .._runtime.compat import renaming
from ._shapes import check_shape

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]

_NAMES = {"scale": "softmax_scale", "alibi": "alibi_slopes", "page_table": "block_table"}


def _logit_options(
    scale: float | None, causal: bool, window_size: Sequence[int], alibi: torch.Tensor | None, softcap: float
) -> tuple[Any, ...]:
    """The operation's, from `scale` to `softcap`. A window on both sides is a causal one that looks ahead."""
    try:
        left, right = map(operator.index, window_size)
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be a pair of ints, got {window_size!r}") from None
    check_bool("causal", causal)
    if softcap:
        check_float("softcap", softcap)
    is_bounded = causal or left >= 0 or right >= 0
    lookahead = 0 if causal or not is_bounded else MAX_LOOKAHEAD if right < 0 else min(right, MAX_LOOKAHEAD)
    window = None if left < 0 else min(left, INT32_MAX) + lookahead + 1
    return scale, is_bounded, window, lookahead, alibi, softcap if softcap and softcap > 0 else None


@renaming(k_cache="k", v_cache="v", cu_seqlens="cu_seqlens_q", ends="cu_seqlens_k", **_NAMES)
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Compute attention within each sequence of a packed batch.

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32.
        k: `[keys, kv_heads, dim]` in q's dtype, or `[pages, page_size, kv_heads, dim]` with a `block_table`.
        v: `[keys, kv_heads, v_dim]` in q's dtype, or `[pages, page_size, kv_heads, v_dim]` with a `block_table`.
        cu_seqlens_q: `[batch + 1]`, int32 or int64, the running total of the sequences' queries.
        cu_seqlens_k: `[batch + 1]`, int32 or int64, the running total of their keys.
        max_seqlen_q: ignored.
        max_seqlen_k: ignored.
        dropout_p: must be 0.
        softmax_scale: the factor on `q . k`. The default is `dim ** -0.5`.
        causal: whether to hide the keys after each query.
        window_size: `(left, right)`, how many keys a query sees before and after its own position. -1 means no limit.
        softcap: a soft cap on the scaled scores, or 0 for no cap.
        alibi_slopes: `[heads]` or `[batch, heads]` floats.
        deterministic: ignored. The results are the same in every run.
        return_attn_probs: whether to return the log-sum-exp too.
        block_table: `[batch, pages]`, int32 or int64, each sequence's pages in order. With it, one more launch finds
            the lengths from `cu_seqlens_k`.

    Returns:
        The output, `[queries, heads, v_dim]` in q's dtype. With `return_attn_probs`, a tuple of the output, the float32
            log-sum-exp `[heads, queries]` and an empty tensor, as flash-attn returns without dropout.
    """
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, since this is for inference, got {dropout_p}")
    check_shape("cu_seqlens_q", cu_seqlens_q, "requests + 1")
    check_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    check_dtype("cu_seqlens_k", cu_seqlens_k.dtype, INDEX_DTYPES)
    starts, ends = cu_seqlens_k[:-1], cu_seqlens_k[1:]
    if block_table is None:  # every request has all the keys as its row, and reads a part
        check_shape("k", k, "keys", "kv_heads", "dim")
        check_shape("v", v, k.shape[0], k.shape[1], "v_dim")
        rows = ends.shape[0] + 2  # a lone row would get another stride, and so another layout
        contexts = *(each.expand(rows, *each.shape) for each in (k, v)), None, ends, starts
    else:
        check_shape("k", k, "pages", "page_size", "kv_heads", "dim")
        check_shape("v", v, *k.shape[:3], "v_dim")
        contexts = k, v, block_table, ends - starts, None
    options = _logit_options(softmax_scale, causal, window_size, alibi_slopes, softcap)
    out, lse = flash_attn_op(q, *contexts, 1, block_table is None, cu_seqlens_q, *options, False, None, "auto")
    return (out, lse.T, out.new_empty(0)) if return_attn_probs else out


@renaming(ends="cache_seqlens", starts="cache_leftpad", **_NAMES)
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: None = None,
    rotary_sin: None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append any new keys and values to a KV cache, and then attend to the cache.

    The append takes one more launch, and skips any token that would lie past the end of its sequence's cache.

    Args:
        q: `[batch, seq, heads, dim]`, in float16, bfloat16 or float32. It is copied if its first two axes cannot be
            flattened into a view.
        k_cache: `[cache_batch, length, kv_heads, dim]` in q's dtype, or `[pages, page_size, kv_heads, dim]` with a
            `block_table`.
        v_cache: `[cache_batch, length, kv_heads, v_dim]` or `[pages, page_size, kv_heads, v_dim]`, likewise.
        k: `[batch, new, kv_heads, dim]` in q's dtype, the keys to write from position `cache_seqlens` on. It needs `v`
            and `cache_seqlens`.
        v: `[batch, new, kv_heads, v_dim]` in q's dtype, their values.
        rotary_cos: must be None. Apply the rotary embedding to q and k before the call.
        rotary_sin: must be None.
        cache_seqlens: `[batch]`, int32 or int64, where each sequence ends in the cache before the append. It is not
            updated. An int applies to every sequence, and None means the whole cache. Both take one more launch.
        cache_batch_idx: `[batch]`, int32 or int64, the row of the cache that each sequence uses. By default sequence b
            uses row b. It is refused together with `block_table`.
        cache_leftpad: `[batch]`, int32 or int64, where each sequence starts in the cache. The default is 0.
        block_table: `[batch, pages]`, int32 or int64, each sequence's pages in order.
        softmax_scale: the factor on `q . k`. The default is `dim ** -0.5`.
        causal: whether to hide the keys after each query.
        window_size: `(left, right)`, how many keys a query sees before and after its own position. -1 means no limit.
        softcap: a soft cap on the scaled scores, or 0 for no cap.
        rotary_interleaved: ignored.
        alibi_slopes: `[heads]` or `[batch, heads]` floats.
        num_splits: 1 acts as `batch_invariant=True` does in `paged_attention`. Any other number is ignored.
        return_softmax_lse: whether to return the log-sum-exp too.

    Returns:
        The output, `[batch, seq, heads, v_dim]` in q's dtype. With `return_softmax_lse`, a tuple of the output and the
            float32 log-sum-exp `[batch, heads, seq]`.
    """
    if rotary_cos is not None or rotary_sin is not None:
        refuse_given("since q and k must be rotated before the call", rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    check_shape("q", q, "batch", "seq", "heads", "dim")
    batch, seq, heads, _ = q.shape
    table = block_table
    if cache_batch_idx is not None:
        refuse_given("with cache_batch_idx", block_table=block_table)
        check_tensor("cache_batch_idx", cache_batch_idx, [batch], dtypes=INDEX_DTYPES, device=q.device)
        table = cache_batch_idx[:, None]
    if cache_seqlens is None:
        refuse_given("without cache_seqlens", k=k)
        check_shape("k_cache", k_cache, "batch", "length", "kv_heads", "dim")
        if block_table is not None:
            check_shape("block_table", block_table, "batch", "pages")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(cache_seqlens, torch.Tensor):
        check_int("cache_seqlens", cache_seqlens, 0)
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int64)
    check_shape("cache_seqlens", cache_seqlens, batch)
    if type(num_splits) is not int:
        check_int("num_splits", num_splits)
    requests = table, cache_seqlens, cache_leftpad, seq, block_table is None
    options = *_logit_options(softmax_scale, causal, window_size, alibi_slopes, softcap), num_splits == 1
    if k is None and v is None:
        out, lse = flash_attn_op(q.flatten(0, 1), k_cache, v_cache, *requests, None, *options, None, "auto")
    else:
        out, lse = flash_attn_appending_op(q.flatten(0, 1), k_cache, v_cache, k, v, *requests, *options, "auto")
    out = out.view(batch, seq, heads, out.shape[2])
    return (out, lse.view(batch, seq, heads).mT) if return_softmax_lse else out
