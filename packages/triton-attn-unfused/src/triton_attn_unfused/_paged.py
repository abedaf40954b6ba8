"""Attention to each request's whole context in a paged cache."""

from typing import Any, NamedTuple

import torch

from ._caches import Stored, check_caches, check_keys
from ._checks import check_logit_options, check_per_head
from ._paged_requests import Requests, check_indices, check_requests
from ._runtime.backend import Backend
from ._runtime.checks import check_bool, check_float
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, Table
from ._runtime.plan import Result
from ._runtime.scales import Scale

FOR_GRADIENT = "train with triton_attn_unfused.attention, on keys and values that are not in a cache"


class PagedCall(NamedTuple):
    """A checked call of any operation on whole contexts, as both back ends take it."""

    q: torch.Tensor
    keys: Stored
    values: Stored | None
    requests: Requests
    causal: bool
    scale: float | None
    window: int | None
    alibi: torch.Tensor | None  # [heads] or [requests, heads]
    softcap: float | None
    sinks: torch.Tensor | None = None
    batch_invariant: bool = False
    lookahead: int = 0  # moves the bounds of `causal` and `window` this far past a query
    empty_lse: float = -torch.inf

    def check_options(self) -> "PagedCall":
        check_float("scale", self.scale)
        check_logit_options(self.causal, self.window, self.softcap)
        check_per_head("sinks", self.sinks, self.q.shape[1], self.q.device)
        check_bool("batch_invariant", self.batch_invariant)
        return self

    def results(self) -> tuple[Result, Result]:
        queries, heads, _ = self.q.shape
        out = Result("out", (queries, heads, 0 if self.values is None else self.values.dim), self.q.dtype)
        return out, Result("lse", (queries, heads), torch.float32)


def paged_call(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    page_table: torch.Tensor,
    context_lens: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    format: str | None,
    k_scale: Scale,
    cache_dtype: torch.dtype | None,
    values: tuple[torch.Tensor, Scale] | None = None,
    **options: Any,
) -> PagedCall:
    """Check the arguments of either public function. `values` is `v_cache` and `v_scale`."""
    if values is None:
        keys, stored_values = check_keys(q, k_cache, True, format, k_scale, cache_dtype), None
    else:
        keys, stored_values = check_caches(q, k_cache, values[0], True, format, k_scale, values[1], cache_dtype)
    check_indices("page_table", page_table, q, "requests", "pages")
    check_indices("context_lens", context_lens, q, q.shape[0] if cu_seqlens is None else "requests")
    requests = check_requests(q, keys, Requests(page_table, context_lens, cu_seqlens))
    check_per_head("alibi", options["alibi"], q.shape[1], q.device)
    return PagedCall(q, keys, stored_values, requests, **options).check_options()


@operation(outs=1, for_gradient=FOR_GRADIENT)
def paged_attention_op(
    q: Batched, k_cache: Cache, v_cache: Cache, page_table: Table, context_lens: Batched, cu_seqlens: Batched | None,
    causal: bool, scale: float | None, window: int | None, alibi: torch.Tensor | None, softcap: float | None,
    sinks: torch.Tensor | None, format: str | None, k_scale: Scale, v_scale: Scale, cache_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> tuple[Result, Result]:  # fmt: skip
    return paged_call(
        q, k_cache, page_table, context_lens, cu_seqlens, format, k_scale, cache_dtype, (v_cache, v_scale),
        causal=causal, scale=scale, window=window, alibi=alibi, softcap=softcap, sinks=sinks,
        batch_invariant=batch_invariant,
    ).results()  # fmt: skip


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    context_lens: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    format: str | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend from each request's new tokens to its whole context in a paged KV cache.

    One call can mix decode, draft tokens and prefill. The logits are those of `attention`. A request's queries are the
    last positions of its context, so write their keys and values to the cache first. A NaN never reaches the result
    from an unused slot, or from one that lies before the window of every query in the request.

    The GPU itself divides up the work, so one CUDA graph serves contexts that grow or differ in length. A call makes
    three launches and needs up to about 100 MB of scratch memory. `cu_seqlens` can add a fourth launch, so leave it out
    when every request has one query.

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32.
        k_cache: `[pages, page_size, kv_heads, dim]`, in q's dtype or in fp8, with any page size. With a `format`, the
            last axis holds a row's bytes instead. If there is one key head, its axis may be left out. Query head h
            reads key head `h // (heads / kv_heads)`.
        v_cache: `[pages, page_size, kv_heads, v_dim]`, likewise. If it is the view `k_cache[..., :v_dim]`, as in MLA,
            each row is read only once. With a `format`, pass `k_cache` again.
        page_table: `[requests, pages]`, int32 or int64. Each row lists a request's pages in order. A page that is
            negative or past the end of the cache is padding.
        context_lens: `[requests]`, int32 or int64, the length of each context including its queries. Positions past the
            end of the table are padding. If a request has more queries than this, then under `causal` its first queries
            have nothing to attend to.
        cu_seqlens: `[requests + 1]`, int32 or int64. Request r has the queries `cu_seqlens[r]:cu_seqlens[r + 1]`. A
            query in no request has nothing to attend to, so a CUDA graph can pad its batch. By default each request has
            one query.
        causal: whether to hide the keys after each query. Unlike in `attention`, it is on by default.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        format: the row format of a quantised MLA cache, as in `sparse_attention`.
        k_scale: the scale of an fp8 `k_cache`, a float or a tensor `[1]` or `[kv_heads]`, as in `sparse_attention`.
        v_scale: the scale of an fp8 `v_cache`, a float or a tensor `[1]` or `[kv_heads]`, as in `sparse_attention`.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        batch_invariant: whether to give a query the same bits in any batch, however its prompt was chunked, and in
            decode as in prefill. Contexts are then never split among programs, so a small batch of long contexts takes
            much longer. A value that is NaN or infinite can still reach the earlier queries of its own chunk.
        out: `[queries, heads, v_dim]` in q's dtype, to hold the output.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        out: `[queries, heads, v_dim]` in q's dtype. A query with nothing to attend to gives zeros.
        lse: float32 `[queries, heads]`, the natural log-sum-exp of the logits and the sink. A query with nothing to
            attend to gets its sink, or -inf if there is none.
    """
    return paged_attention_op(
        q, k_cache, v_cache, page_table, context_lens, cu_seqlens, causal, scale, window, alibi, softcap, sinks, format,
        k_scale, v_scale, cache_dtype, batch_invariant, out, backend,
    )  # fmt: skip


@operation(outs=0, for_gradient=FOR_GRADIENT)
def paged_key_mass_op(
    q: Batched, k_cache: Cache, page_table: Table, context_lens: Batched, cu_seqlens: Batched | None, causal: bool,
    scale: float | None, window: int | None, alibi: torch.Tensor | None, softcap: float | None,
    sinks: torch.Tensor | None, format: str | None, k_scale: Scale, cache_dtype: torch.dtype | None,
) -> Result:  # fmt: skip
    call = paged_call(
        q, k_cache, page_table, context_lens, cu_seqlens, format, k_scale, cache_dtype,
        causal=causal, scale=scale, window=window, alibi=alibi, softcap=softcap, sinks=sinks,
    )  # fmt: skip
    return Result("mass", (call.requests.num_requests, q.shape[1], call.requests.capacity(call.keys)), torch.float32)


def paged_key_mass(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    page_table: torch.Tensor,
    context_lens: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    format: str | None = None,
    k_scale: float | torch.Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Sum each cached token's attention probability over its request's queries, without storing the probabilities.

    This is `key_mass` for a paged cache. It makes one launch more than `paged_attention`, and its scratch memory is
    linear in length.

    Args:
        q: `[queries, heads, dim]`, in float16, bfloat16 or float32.
        k_cache: `[pages, page_size, kv_heads, dim]`, in q's dtype or quantised, as in `paged_attention`.
        page_table: `[requests, pages]`, int32 or int64, as in `paged_attention`.
        context_lens: `[requests]`, int32 or int64, as in `paged_attention`.
        cu_seqlens: `[requests + 1]`, int32 or int64, as in `paged_attention`.
        causal: whether to hide the keys after each query.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        format: the row format of a quantised MLA cache, as in `sparse_attention`.
        k_scale: the scale of an fp8 `k_cache`, a float or a tensor `[1]` or `[kv_heads]`, as in `sparse_attention`.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The sum for each position, float32 `[requests, heads, page_table.shape[1] * page_size]`. It is zero for padding,
            and past the end of each context.
    """
    return paged_key_mass_op(
        q, k_cache, page_table, context_lens, cu_seqlens, causal, scale, window, alibi, softcap, sinks, format, k_scale,
        cache_dtype, backend,
    )  # fmt: skip
