"""`mass[request, head, position] = sum over the request's queries of their probabilities`, from each row's stats.

A program takes a tile of a request's keys and up to MEMBERS of the heads that read them. It visits the queries in
order, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from ..._runtime.device_functions import runtime_range, wait_for_earlier_kernels
from ..cache_rows import decode_rows, load_chunks, load_rows
from ..logits import queries_that_see
from ..online_softmax import load_stats, weight_of
from ..vectors import query_pointers
from .attention import tile_of_logits
from .tasks import Rows, head_starts, load_pages, load_task, logit_rows, slots_in


@triton.jit
def _add_up(problem, task, stats_ptr, kv_head, first_member, first, MEMBERS: tl.constexpr, CONFIG: tl.constexpr):
    """`[MEMBERS, keys]`, for the keys from `first`."""
    QUERIES: tl.constexpr = CONFIG.rows // MEMBERS
    key, place = first + tl.arange(0, CONFIG.keys), tl.arange(0, CONFIG.rows)
    slot = slots_in(load_pages(problem, task, key), problem, task, key)
    keys = load_rows(problem.k_cache, head_starts(problem, task, kv_head)[0], slot, CONFIG.widths)
    keys = decode_rows(problem.k_cache, keys, problem.q.ptr.dtype.element_ty, CONFIG.widths, CONFIG.e4m3_format)
    member, mass = first_member + place % MEMBERS, tl.zeros([CONFIG.rows, CONFIG.keys], tl.float32)
    head = kv_head * CONFIG.group + member
    start, end = queries_that_see(first, task.q_len, task.offset, problem.window, CONFIG.causal, CONFIG.keys)
    for lowest in runtime_range(start, end, QUERIES):
        exists = (lowest + place // MEMBERS < end) & (member < CONFIG.group)
        query = (task.first_query + lowest + place // MEMBERS).to(tl.int64)
        rows = Rows(member, head, query, query * problem.kv_heads * CONFIG.group + head, exists)
        row_max, normalizer = load_stats(stats_ptr, rows.row, exists)
        q = load_chunks(
            query_pointers(problem.q, rows), exists, problem.q.dim_stride, problem.k_cache.DIM, CONFIG.widths
        )
        bounds = logit_rows(problem, task, rows, lowest, lowest + QUERIES - 1, CONFIG.keys)
        logits = tile_of_logits(q, keys, slot, first, bounds, problem, kv_head, CONFIG)
        mass += tl.where(exists[:, None], weight_of(logits, row_max[:, None], problem.unit) * normalizer[:, None], 0.0)
    return tl.sum(mass.reshape(QUERIES, MEMBERS, CONFIG.keys), 0)


@triton.jit(do_not_specialize=["capacity"])
def paged_key_mass_kernel(
    problem, requests_ptr, stats_ptr, mass_ptr, capacity, MEMBERS: tl.constexpr, CONFIG: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    HEAD_TILES: tl.constexpr = (CONFIG.group + MEMBERS - 1) // MEMBERS
    first_member, rest = tl.program_id(0) % HEAD_TILES * MEMBERS, tl.program_id(0) // HEAD_TILES
    kv_head, rest, key_tiles = (
        (rest % problem.kv_heads).to(tl.int64),
        rest // problem.kv_heads,
        tl.cdiv(capacity, CONFIG.keys),
    )
    first, request = rest % key_tiles * CONFIG.keys, rest // key_tiles
    task, mass = load_task(requests_ptr, request), tl.zeros([MEMBERS, CONFIG.keys], tl.float32)
    if first < task.end:
        mass = _add_up(problem, task, stats_ptr, kv_head, first_member, first, MEMBERS, CONFIG)
    member, key = first_member + tl.arange(0, MEMBERS)[:, None], first + tl.arange(0, CONFIG.keys)[None, :]
    row = (request.to(tl.int64) * problem.kv_heads + kv_head) * CONFIG.group + member
    tl.store(mass_ptr + row * capacity + key, mass, mask=(member < CONFIG.group) & (key < capacity))
