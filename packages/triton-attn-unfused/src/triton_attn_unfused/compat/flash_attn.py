"""flash-attn 2.8's calls for inference, on the `auto` back end.

As there, `causal` and `window_size` align the last query with the last key, and a query with nothing to attend gives
zeros and a log-sum-exp of +inf. Any page size works. `backward` through a result raises. With `causal` and ALiBi,
flash-attn shifts each log-sum-exp by `slope * position`, and these do not.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from .._flash_attn import MAX_LOOKAHEAD, flash_attn_appending_op, flash_attn_op
from .._runtime.checks import INDEX_DTYPES, INT32_MAX, check_bool, check_dtype, check_float, check_int, check_tensor
from .._runtime.compat import renaming
from ._shapes import check_shape, refuse_given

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
    """Attend within packed sequences. `k` and `v` are `[keys, kv_heads, dim]`, or pages with a `block_table`.

    With `return_attn_probs` it returns the output, the log-sum-exp `[heads, queries]` and an empty tensor, as
    flash-attn does without dropout. The longest lengths are not needed, and results always repeat.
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
    """Write any `k` and `v` at `cache_seqlens`, then attend with `q` `[batch, seq, heads, dim]`.

    The caches are `[batch, length, kv_heads, dim]`, or pages with a `block_table`. A write past their end is skipped.
    `num_splits=1` makes the result batch-invariant; with any other value the kernels choose.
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
