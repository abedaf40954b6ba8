"""The launches and scratch behind paged attention: a schedule, attention for each kind of request, and a merge."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._caches import Stored
from ..._checks import MAX_LENGTH
from ..._flash_attn import appending_call, flash_attn_appending_op, flash_attn_op, flash_call
from ..._paged import PagedCall, paged_attention_op, paged_call, paged_key_mass_op
from ..._runtime.device_functions import Indices, Matrix, indices_group, vector
from ..._runtime.device_pages import Pages
from ..._runtime.plan import Fill, Launch, Ref, Step, pointer, scratch
from ..._runtime.sizes import ceil_div, minimum, next_power_of_2
from ..cache_rows import RowCache, row_cache
from ..logits import logit_options
from ..vectors import heads_group, query_heads
from . import tiles
from .append import paged_append_kernel
from .choices import group_of, portable_choice
from .key_mass import paged_key_mass_kernel
from .kinds import kinds_of
from .merge import paged_merge_kernel
from .results import Results
from .schedule import Batch, paged_schedule_kernel
from .tasks import RECORD_SIZE, Problem, TablePointer, UnpagedCache
from .tiles import FEW_ROWS


def _cache(stored: Stored, unpaged: bool) -> RowCache:
    cache = row_cache(stored)
    return cache._replace(pages=Pages(stored.cache.shape[1], 1, stored.cache.stride(1), 0)) if unpaged else cache


def _problem(call: PagedCall) -> Problem:
    keys, values, unpaged = call.keys, call.values or call.keys, call.requests.unpaged
    q, table, alibi = call.q, call.requests.page_table, call.alibi
    return Problem(
        q=query_heads(q),
        k_cache=_cache(keys, unpaged),
        v_cache=_cache(values, unpaged),
        unpaged=UnpagedCache(keys.cache.shape[0], keys.cache.stride(0), values.cache.stride(0)) if unpaged else None,
        table=None if table is None else TablePointer(table, *table.stride()),
        alibi=None if alibi is None else Matrix(alibi, alibi.stride(0) if alibi.ndim == 2 else 0, alibi.stride(-1)),
        mask=None,
        window=None if call.window is None else minimum(call.window, MAX_LENGTH + call.lookahead),
        lookahead=call.lookahead,
        kv_heads=call.keys.kv_heads,
        **logit_options(q.shape[2], call.scale, alibi, call.softcap),
    )


def _attend(call: PagedCall, problem: Problem, results: Results, requests_ptr: Ref | None = None) -> list[Launch]:
    requests, kinds = call.requests, kinds_of(call)
    first, other = kinds[0], kinds[1] if len(kinds) > 1 else None
    batch = Batch(
        ends=Indices(requests.ends, requests.ends.stride(0)),
        starts=indices_group(requests.starts),
        cu_seqlens=indices_group(requests.cu_seqlens),
        requests=requests.num_requests,
        queries=call.q.shape[0],
        queries_each=requests.queries_each,
        appended=requests.appended,
        capacity=requests.capacity(call.keys),
        window=problem.window,
        lookahead=call.lookahead,
        CAUSAL=call.causal,
        GROUP=first.group,
    )
    schedules = {"schedule": first.schedule, "other_schedule": other and other.schedule}
    block, num_warps = tiles.schedule_block(requests.num_requests)
    schedule = Launch(
        paged_schedule_kernel,
        sum(ceil_div(kind.schedule.max_tasks, tiles.SCHEDULE_TASKS) for kind in kinds),
        batch=batch,
        requests_ptr=requests_ptr,
        TASKS=tiles.SCHEDULE_TASKS,
        BLOCK=block,
        num_warps=num_warps,
        enable_fp_fusion=False,  # so that all threads get the same sums, and agree on the splits
        **schedules,
    )
    (config, programs), (other_config, other_programs) = first.merging(), other.merging() if other else (None, 0)
    merge = Launch(
        paged_merge_kernel,
        programs + other_programs,
        results=results,
        kv_heads=call.keys.kv_heads,
        programs=programs,
        partials=first.partials,
        other_partials=other and other.partials,
        CONFIG=config,
        OTHER_CONFIG=other_config,
        enable_fp_fusion=False,  # or threads that share a row round its sum differently, and race to pass it on
        **schedules,
    )
    return [schedule, *(kind.attend(problem, results) for kind in kinds), merge]


def _plan_output(call: PagedCall, out: torch.Tensor, lse: torch.Tensor) -> list[Launch]:
    if not (call.q.shape[1] and call.q.shape[0]):
        return []
    problem = _problem(call)
    results = Results(query_heads(out), lse, None, vector(call.sinks), problem.unit, call.empty_lse)
    return _attend(call, problem, results)


@paged_attention_op.plan
def plan_paged_attention(
    v_cache: torch.Tensor, v_scale: Any, out: torch.Tensor, lse: torch.Tensor, **inputs: Any
) -> list[Launch]:
    return _plan_output(paged_call(values=(v_cache, v_scale), **inputs), out, lse)


@flash_attn_op.plan
def plan_flash_attn(out: torch.Tensor, lse: torch.Tensor, **inputs: Any) -> list[Launch]:
    return _plan_output(flash_call(**inputs), out, lse)


@flash_attn_appending_op.plan
def plan_flash_attn_appending(
    k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, **inputs: Any
) -> list[Launch]:
    call, (requests, tokens, kv_heads, dim) = appending_call(k, v, **inputs), k.shape
    append = Launch(
        paged_append_kernel,
        requests * tokens * kv_heads,
        problem=_problem(call),
        lengths=indices_group(call.requests.ends),
        k=heads_group(k),
        v=heads_group(v),
        tokens=tokens,
        capacity=call.requests.capacity(call.keys),
        BLOCK=next_power_of_2(max(dim, v.shape[3])),
        num_warps=1,
    )
    return [append, *_plan_output(call, out, lse)]


@paged_key_mass_op.plan
def plan_paged_key_mass(mass: torch.Tensor, **inputs: Any) -> Sequence[Step]:
    call = paged_call(**inputs)
    (queries, heads, _), (requests, _, capacity), kv_heads = call.q.shape, mass.shape, call.keys.kv_heads
    if not (heads and queries):
        return [Fill(pointer(mass), 0)]
    problem, group = _problem(call), group_of(call)
    stats = scratch("stats", 2 * queries * heads, torch.float32)
    listed = scratch("requests", (requests + 1) * RECORD_SIZE, torch.int32)
    find_stats = _attend(call, problem, Results(None, None, stats, vector(call.sinks), problem.unit, 0.0), listed)
    _, config, options, *_ = portable_choice(call, many_rows=call.requests.cu_seqlens is not None or group > FEW_ROWS)
    members = min(next_power_of_2(group), config.rows)
    add_up = Launch(
        paged_key_mass_kernel,
        requests * ceil_div(capacity, config.keys) * kv_heads * ceil_div(group, members),
        problem=problem,
        requests_ptr=listed,
        stats_ptr=stats,
        mass_ptr=mass,
        capacity=capacity,
        MEMBERS=members,
        CONFIG=config,
        **options | {"num_stages": 1},
    )
    return [*find_stats, add_up]
