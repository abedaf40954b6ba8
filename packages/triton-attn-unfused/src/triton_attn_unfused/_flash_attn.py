"""Attention to whole contexts with flash-attn's conventions, for its drop-ins and for FlashMLA's dense form.

A query with nothing to attend has a log-sum-exp of +inf. `Requests` and `PagedCall` explain the other arguments.
"""

from typing import Annotated, Any

import torch

from ._caches import check_caches, check_queries
from ._checks import MAX_LENGTH, Sequences
from ._paged import FOR_GRADIENT, PagedCall
from ._paged_requests import Requests, check_indices, check_requests
from ._runtime.checks import FLOAT_DTYPES, check_bool, check_int, check_tensor, check_writable
from ._runtime.operation import operation
from ._runtime.parameters import WRITTEN, Batched, Free, Table
from ._runtime.plan import Result

MAX_LOOKAHEAD = MAX_LENGTH // 2

PagedCache = Annotated[torch.Tensor, Free(0, 1, shrinks=False)]  # whose size is free if each is a whole context
WrittenPagedCache = Annotated[PagedCache, WRITTEN]
QueriesEach = Annotated[int, Free()]
Slopes = Annotated[torch.Tensor | None, Free(slice(-2, -1))]  # [heads] or [requests, heads]


def flash_call(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    ends: torch.Tensor,
    starts: torch.Tensor | None,
    queries_each: int,
    unpaged: bool,
    cu_seqlens: torch.Tensor | None = None,
    appended: int = 0,
    **options: Any,
) -> PagedCall:
    check_queries(q)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, ["pages", "page_size", "kv_heads", "dim"], dtypes=[q.dtype])
    keys, values = check_caches(q, k_cache, v_cache, True, None, None, None, None)
    check_bool("unpaged", unpaged)
    check_int("queries_each", queries_each, 0)
    check_int("lookahead", options["lookahead"], 0, MAX_LOOKAHEAD)
    check_indices("ends", ends, q, "requests")
    if starts is not None:
        check_indices("starts", starts, q, ends.shape[0])
    requests = check_requests(
        q, keys, Requests(page_table, ends, cu_seqlens, queries_each, starts, appended, unpaged or page_table is None)
    )
    if (alibi := options["alibi"]) is not None:
        check_tensor(
            "alibi", alibi, [q.shape[1]], [requests.num_requests, q.shape[1]], dtypes=FLOAT_DTYPES, device=q.device
        )
    return PagedCall(q, keys, values, requests, empty_lse=torch.inf, **options).check_options()


@operation(outs=1, for_gradient=FOR_GRADIENT)
def flash_attn_op(
    q: Batched, k_cache: PagedCache, v_cache: PagedCache, page_table: Table | None, ends: Batched,
    starts: Batched | None, queries_each: QueriesEach, unpaged: bool, cu_seqlens: Batched | None, scale: float | None,
    causal: bool, window: int | None, lookahead: int, alibi: Slopes, softcap: float | None, batch_invariant: bool,
) -> tuple[Result, Result]:  # fmt: skip
    return flash_call(
        q, k_cache, v_cache, page_table, ends, starts, queries_each, unpaged, cu_seqlens, scale=scale, causal=causal,
        window=window, lookahead=lookahead, alibi=alibi, softcap=softcap, batch_invariant=batch_invariant,
    ).results()  # fmt: skip


def appending_call(k: torch.Tensor, v: torch.Tensor, **arguments: Any) -> PagedCall:
    """`k` and `v` are `[requests, tokens, kv_heads, dim]`, and are to be written from each request's end on."""
    check_tensor("k", k, ["requests", "tokens", "kv_heads", "dim"])
    call = flash_call(appended=k.shape[1], **arguments)
    for name, new, stored in (("k", k, call.keys), ("v", v, call.values or call.keys)):
        shape = [call.requests.num_requests, k.shape[1], stored.kv_heads, stored.dim]
        check_tensor(name, new, shape, dtypes=[call.q.dtype], device=call.q.device)
        check_writable(f"{name}_cache", stored.cache)
    return call


@operation(outs=0, for_gradient=FOR_GRADIENT)
def flash_attn_appending_op(
    q: Batched, k_cache: WrittenPagedCache, v_cache: WrittenPagedCache, k: Sequences, v: Sequences,
    page_table: Table | None, ends: Batched, starts: Batched | None, queries_each: QueriesEach, unpaged: bool,
    scale: float | None, causal: bool, window: int | None, lookahead: int, alibi: Slopes, softcap: float | None,
    batch_invariant: bool,
) -> tuple[Result, Result]:  # fmt: skip
    return appending_call(
        k, v, q=q, k_cache=k_cache, v_cache=v_cache, page_table=page_table, ends=ends, starts=starts,
        queries_each=queries_each, unpaged=unpaged, scale=scale, causal=causal, window=window, lookahead=lookahead,
        alibi=alibi, softcap=softcap, batch_invariant=batch_invariant,
    ).results()  # fmt: skip
