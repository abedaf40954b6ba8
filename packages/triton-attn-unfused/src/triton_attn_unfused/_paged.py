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
    """Return the output `[queries, heads, v_dim]`, and each softmax's natural log-sum-exp, float32 `[queries, heads]`.

    Decode, drafts and prefill mix in one call. A query with nothing to attend gives zeros, and an lse of its sink or
    -inf. It has no gradient: `backward` through a new result raises.

    Args:
        q: `[queries, heads, dim]` in float16, bfloat16 or float32.
        k_cache: `[pages, page_size, kv_heads, dim]` in q's dtype or in fp8. Head h reads key head
            `h // (heads / kv_heads)`. One key head needs no axis. Or the bytes of a row `format`.
        v_cache: likewise, `v_dim` wide. If it is `k_cache[..., :512]`, as in MLA, each row is read once.
            With a row format, pass the same cache again.
        page_table: int32 or int64 `[requests, pages]`. A page that is negative or past the end is padding.
        context_lens: int32 or int64 `[requests]`. A request's queries are the last positions of its context, so
            their keys must be in the cache already. Positions past the table are padding.
        cu_seqlens: int32 or int64 `[requests + 1]`, the running total of queries. Without it, each request has one.
        causal: hide the keys after a query.
        scale: `dim ** -0.5` by default.
        window: as in `attention`.
        alibi: as in `attention`.
        softcap: as in `attention`.
        sinks: as in `attention`.
        format: as in `sparse_attention`.
        k_scale: as in `sparse_attention`.
        v_scale: as in `sparse_attention`.
        cache_dtype: as in `sparse_attention`.
        batch_invariant: make a query's bits independent of the rest of the batch, and of how a prefill is chunked.
            Decoding then takes longer. A value that is not finite still reaches the earlier queries of its chunk.
        out: where to put the output.
        backend: `"auto"`, `"triton"` or `"torch"`.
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
    return Result("mass", (call.requests.number, q.shape[1], call.requests.capacity(call.keys)), torch.float32)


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
    """Return each cached token's probability, summed over its request's queries, in linear memory.

    The result is float32 `[requests, heads, page_table.shape[1] * page_size]`, with zeros for padding and past each
    context. The arguments are those of `paged_attention`. It has no gradient.
    """
    return paged_key_mass_op(
        q, k_cache, page_table, context_lens, cu_seqlens, causal, scale, window, alibi, softcap, sinks, format, k_scale,
        cache_dtype, backend,
    )  # fmt: skip
