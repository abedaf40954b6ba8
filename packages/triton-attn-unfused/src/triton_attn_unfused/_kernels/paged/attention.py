"""The portable kernel: an online softmax over a task's keys, for any cache and any tile of rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device_functions import runtime_range, wait_for_earlier_kernels
from ..cache_rows import chunk_zeros, decode_rows, load_chunks, load_rows, scale_of
from ..logits import logits_of
from ..online_softmax import LOWEST_MAX, softmax_step
from ..vectors import at_least_one, dot, query_pointers
from .results import end_task, store_acc
from .tasks import head_starts, load_pages, load_task, rows_at, slots_in, task_bounds


class Config(NamedTuple):
    causal: bool
    group: int  # heads for each key head
    rows: int
    keys: int
    v_dim: int  # 0 if only the rows' stats are wanted
    widths: tuple[int, ...]  # of a key's chunks
    v_widths: tuple[int, ...]
    v_in_k: bool  # the values are the first chunks of the keys
    e4m3_format: int  # from `fp8_format`
    read_ahead: bool  # by hand, where Triton does not
    precision: str
    whole_tiles: bool = True  # `load_pages` bounds the keys, so `logits_of` need not


@triton.jit
def tile_of_logits(q, keys, slot, first, bounds, problem, kv_head, CONFIG: tl.constexpr):
    products = chunk_zeros(CONFIG.rows, CONFIG.keys)
    for i in tl.static_range(len(q)):
        products = dot(q[i], tl.trans(keys[i]), products, CONFIG.precision)
    products *= scale_of(problem.k_cache, kv_head)
    logits = logits_of(products, first, tl.arange(0, CONFIG.keys), bounds, problem, CONFIG)
    return tl.where((slot >= 0)[None, :], logits, float("-inf"))


@triton.jit
def _online_softmax(problem, task, kv_head, rows, CONFIG: tl.constexpr):
    KEYS: tl.constexpr = CONFIG.keys
    bounds = task_bounds(problem, task, rows, CONFIG)
    q_ptr, key = query_pointers(problem.q, rows), tl.arange(0, KEYS)
    k_ptr, v_ptr = head_starts(problem, task, kv_head)
    # Pages are read a tile early, so that Triton can read the keys ahead without waiting for them.
    page = load_pages(problem, task, bounds.start + key)
    q, acc = load_chunks(q_ptr, rows.exists, problem.q.dim_stride, problem.k_cache.DIM, CONFIG.widths), ()
    for i in tl.static_range(len(CONFIG.v_widths)):
        acc += (chunk_zeros(CONFIG.rows, CONFIG.v_widths[i]),)
    row_max, row_sum = tl.full([CONFIG.rows], LOWEST_MAX, tl.float32), tl.zeros([CONFIG.rows], tl.float32)
    if CONFIG.read_ahead:
        loaded = load_rows(problem.k_cache, k_ptr, slots_in(page, problem, task, bounds.start + key), CONFIG.widths)
        page_ahead = load_pages(problem, task, bounds.start + KEYS + key)

    for done in runtime_range(0, at_least_one(task.end - bounds.start), KEYS):
        first = bounds.start + done
        slot = slots_in(page, problem, task, first + key)
        if CONFIG.read_ahead:
            keys = decode_rows(problem.k_cache, loaded, q[0].dtype, CONFIG.widths, CONFIG.e4m3_format)
            page, page_ahead = page_ahead, load_pages(problem, task, first + 2 * KEYS + key)
            loaded = load_rows(problem.k_cache, k_ptr, slots_in(page, problem, task, first + KEYS + key), CONFIG.widths)
        else:
            page = load_pages(problem, task, first + KEYS + key)
            keys = load_rows(problem.k_cache, k_ptr, slot, CONFIG.widths)
            keys = decode_rows(problem.k_cache, keys, q[0].dtype, CONFIG.widths, CONFIG.e4m3_format)
        logits = tile_of_logits(q, keys, slot, first, bounds, problem, kv_head, CONFIG)
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        row_sum, earlier, acc = row_sum * rescale + tl.sum(weights, 1), acc, ()
        if CONFIG.v_in_k:
            values = keys
        else:
            values = load_rows(problem.v_cache, v_ptr, slot, CONFIG.v_widths)
            values = decode_rows(problem.v_cache, values, q[0].dtype, CONFIG.v_widths, CONFIG.e4m3_format)
        for i in tl.static_range(len(CONFIG.v_widths)):
            acc += (dot(weights, values[i], earlier[i] * rescale[:, None], CONFIG.precision),)
    return row_max, row_sum, acc


@triton.jit
def paged_attention_kernel(problem, tasks_ptr, partials, results, CONFIG: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    # Key heads are neighbours, as they are in memory.
    index, kv_head = tl.program_id(0) // problem.kv_heads, (tl.program_id(0) % problem.kv_heads).to(tl.int64)
    task = load_task(tasks_ptr, index)
    if index < tl.load(tasks_ptr):
        rows = rows_at(task, kv_head, problem.kv_heads, tl.arange(0, CONFIG.rows), CONFIG.group, CONFIG.rows)
        row_max, row_sum, acc = _online_softmax(problem, task, kv_head, rows, CONFIG)
        factor = end_task(problem, partials, results, task, kv_head, rows, row_max, row_sum, CONFIG.v_dim)[:, None]
        for i in tl.static_range(len(CONFIG.v_widths)):
            column = i * CONFIG.v_widths[0] + tl.arange(0, acc[i].shape[1])
            store_acc(problem, partials, results, task, kv_head, rows, acc[i] * factor, column, CONFIG.v_dim)
