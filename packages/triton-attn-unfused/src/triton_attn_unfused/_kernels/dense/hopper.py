"""Dense attention for Hopper, without a mask.

A task is a tile of one head's queries. One warp brings its queries, keys and values by TMA, and each warp group attends
with 64 of the queries. A program takes several tasks, and loads the next while it ends the last.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from ..._runtime.device_functions import LOG2_E, wait_for_earlier_kernels
from ..._runtime.device_gluon import arrive_together, barrier, tma_load, tma_store, uniform
from ..._runtime.plan import Descriptor
from ..._runtime.sizes import where
from ..hopper.layouts import allocate_barriers, rows_layout
from ..hopper.rings import GROUP_ROWS, allocate_rings, allocate_tiles, release, wait_until_free, wait_until_full
from ..hopper.softmax import (
    as_operand,
    finish_sums,
    for_each_row,
    online_softmax,
    own_rows,
    start_products,
    start_sums,
    zero_sums,
)
from ..logits import LOWEST_MAX, LogitRows, logits_of, normaliser, visible_keys
from ..vectors import vector_pointers


class Task(NamedTuple):
    batch: Any
    head: Any
    first_query: Any
    start: Any  # of the keys that it sees
    tiles: Any


def descriptor(by_head: torch.Tensor, axes: tuple[int, ...], rows: int, columns: int) -> Descriptor:
    """For tiles of a tensor whose `axes` are its batch, heads, rows and columns. Past an edge, TMA reads zeros."""
    shape = tuple(by_head.shape[axis] for axis in axes)
    strides = (*(where(by_head.shape[axis] > 1, by_head.stride(axis), 8) for axis in axes[:3]), 1)
    return Descriptor(by_head, shape, strides, (1, 1, rows, columns), gl.NVMMASharedLayout(128, 16, rank=4))


@gluon.jit
def _as_block(buffer, descriptor):
    return buffer._reinterpret(buffer.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def _find_task(problem, index, paired, CONFIG: gl.constexpr):
    """Later queries, which may have more keys, come first. Or they alternate with earlier ones, in equal pairs."""
    ROWS: gl.constexpr = CONFIG.warp_groups * GROUP_ROWS
    row_tiles, heads = gl.cdiv(problem.q_len, ROWS), problem.kv_heads * CONFIG.group
    place, rest = index % row_tiles, index // row_tiles
    first_query = gl.where((place & paired) != 0, place >> 1, row_tiles - 1 - (place >> paired)) * ROWS
    lowest = first_query + problem.offset
    start, end = visible_keys(lowest, lowest + ROWS - 1, problem.k_len, problem.window, CONFIG.causal, CONFIG.keys)
    return Task(rest // heads, rest % heads, first_query, start, gl.maximum(gl.cdiv(end - start, CONFIG.keys), 1))


@gluon.jit
def _next_task(index, paired):
    """A program takes every so-manieth task, or pair of them."""
    return gl.where((~index & paired) != 0, index + 1, index - paired + (gl.num_programs(0) << paired))


@gluon.jit
def _load_tile(descriptor, ring, step, batch, head, first):
    buffer, full = wait_until_free(ring, step)
    mbarrier.expect(full, 2 * buffer.numel)
    tma_load(descriptor, [batch, head, first, 0], full, _as_block(buffer, descriptor))


@gluon.jit
def _load(problem, tasks, paired, q, k, v, queries, keys, values, PASSES: gl.constexpr, CONFIG: gl.constexpr):
    """With two PASSES over the keys, the first has no values."""
    index, q_step, k_step, v_step = gl.program_id(0) << paired, 0, 0, 0
    while index < tasks:
        task = _find_task(problem, index, paired, CONFIG)
        for group in gl.static_range(CONFIG.warp_groups):
            _load_tile(q, queries, q_step + group, task.batch, task.head, task.first_query + group * GROUP_ROWS)
        for done in gl.static_range(PASSES):
            for tile in range(task.tiles):
                first = task.start + tile * CONFIG.keys
                _load_tile(k, keys, k_step + tile, task.batch, task.head // CONFIG.group, first)
                if done == PASSES - 1:
                    _load_tile(v, values, v_step + tile, task.batch, task.head // CONFIG.group, first)
            k_step += task.tiles
        index, q_step, v_step = _next_task(index, paired), q_step + CONFIG.warp_groups, v_step + task.tiles


@gluon.jit
def _logit_rows(problem, task, first_query, CONFIG: gl.constexpr):
    lowest, slope = first_query + problem.offset, 0
    position = lowest + own_rows(CONFIG)
    if problem.alibi is not None:
        slope = gl.load(problem.alibi.ptr + task.head.to(gl.int64) * problem.alibi.stride + 0 * position).to(gl.float32)
    return LogitRows(problem.k_len, position, position, lowest, lowest + 63, slope, task.start, 0, 0, 0, 0, 0)


@gluon.jit
def _store_output(out, result, problem, task, first_query, queries, q_step, passage, CONFIG: gl.constexpr):
    """It passes through the buffer of its queries, so that each thread can store 16 bytes at a time."""
    LAYOUT: gl.constexpr = rows_layout(8, 8, 4)
    if CONFIG.v_block < CONFIG.dim_block:
        passage = passage.slice(0, CONFIG.v_block, 1)
    passage.store(result.to(passage.dtype))
    barrier()
    vectors = passage.load(LAYOUT)
    fence_async_shared()
    release(queries, q_step)
    query = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, CONFIG.v_block, gl.SliceLayout(0, LAYOUT))[None, :]
    out_ptr = vector_pointers(out, task.batch.to(gl.int64), first_query.to(gl.int64), task.head.to(gl.int64))
    out_ptr += query.to(gl.int64) * out.seq_stride + column.to(gl.int64) * out.dim_stride
    gl.store(out_ptr, vectors, mask=(query < problem.q_len - first_query) & (column < CONFIG.v_dim))


@gluon.jit
def _row_stats(q, keys, step, tiles, rows, problem, turns, turn, GROUP: gl.constexpr, CONFIG: gl.constexpr):
    """Each row's largest logit and sum of weights. And the next tile's products, with which the second pass starts."""
    products = warpgroup_mma_wait(0, deps=[start_products(q, keys, step, CONFIG)])
    release(keys, step)
    column, to_base_2 = gl.arange(0, CONFIG.keys, gl.SliceLayout(0, products.type.layout)), problem.unit * LOG2_E
    row_max = gl.full([GROUP_ROWS], LOWEST_MAX, gl.float32, gl.SliceLayout(1, products.type.layout))
    row_sum = gl.zeros_like(row_max)
    for tile in range(tiles):
        logits = logits_of(products, rows.start + tile * CONFIG.keys, column, rows, problem, CONFIG)
        new_max = gl.maximum(row_max, gl.max(logits, 1))
        logits -= new_max[:, None]  # which frees the registers of the products for the next ones
        if CONFIG.turns:
            mbarrier.wait(turns.index(GROUP), (turn + tile + 1 - GROUP) & 1)
        pending = start_products(q, keys, step + tile + 1, CONFIG)
        row_sum = row_sum * gl.exp2((row_max - new_max) * to_base_2) + gl.sum(gl.exp2(logits * to_base_2), 1)
        wait_until_full(keys, step + tile + 1)  # as in `online_softmax`, for ptxas
        if CONFIG.turns:
            arrive_together(turns.index(1 - GROUP))
        row_max, products = new_max, warpgroup_mma_wait(0, deps=[pending])
        release(keys, step + tile + 1)
    return row_max, row_sum, logits_of(products, rows.start, column, rows, problem, CONFIG)


@gluon.jit
def _stage_probs(passage, tile, PENDING: gl.constexpr):
    tma.store_wait(PENDING)
    barrier()
    passage.store(tile)
    fence_async_shared()
    barrier()


@gluon.jit
def _store_probs(probs, passage, task, first_query, first):
    tma_store(probs, [task.batch, task.head, first_query, first], _as_block(passage, probs))


@gluon.jit
def _unboosted(probs, BOOST: gl.constexpr):
    if BOOST:  # as a product in Triton, each pair would be taken apart and packed again
        factors = gl.full(probs.shape, 0.5**BOOST, gl.float16, probs.type.layout)
        probs = gl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [probs, factors], gl.float16, True, 2)
    return probs


@gluon.jit
def _write_probs(
    q, keys, values, k_step, v_step, probs, passages, GROUP: gl.constexpr, task, first_query, rows, problem, row_max, factor, logits,
    CONFIG: gl.constexpr,
):  # fmt: skip
    """Store the probabilities, and return their weighted sum of values. It overlaps its work as `online_softmax` does."""
    UNBOOST: gl.constexpr = 0.5**CONFIG.boost
    log_factor, sums = gl.log2(factor) + CONFIG.boost, zero_sums(CONFIG)
    column, to_base_2 = gl.arange(0, CONFIG.keys, gl.SliceLayout(0, logits.type.layout)), problem.unit * LOG2_E
    for tile in range(task.tiles - 1):
        first = task.start + tile * CONFIG.keys
        logits -= row_max[:, None]
        next_products = start_products(q, keys, k_step + tile + 1, CONFIG)
        operand = as_operand(gl.exp2(logits * to_base_2 + log_factor[:, None]), sums, q.dtype)
        passage = passages.index(GROUP * CONFIG.passages + ((v_step + tile) & (CONFIG.passages - 1)))
        if CONFIG.serial:
            _stage_probs(passage, _unboosted(operand, CONFIG.boost), CONFIG.passages - 1)
            _store_probs(probs, passage, task, first_query, first)
        wait_until_full(values, v_step + tile)
        next_sums = start_sums(operand, values, v_step + tile, sums)
        if not CONFIG.serial:
            _stage_probs(passage, _unboosted(operand, CONFIG.boost), CONFIG.passages - 1)
            _store_probs(probs, passage, task, first_query, first)
        products, sums, _ = warpgroup_mma_wait(0, deps=[next_products, next_sums, operand])
        release(keys, k_step + tile + 1)
        release(values, v_step + tile)
        logits = logits_of(products, first + CONFIG.keys, column, rows, problem, CONFIG)
    end, last = task.start + task.tiles * CONFIG.keys, v_step + task.tiles - 1
    last_operand = as_operand(gl.exp2((logits - row_max[:, None]) * to_base_2 + log_factor[:, None]), sums, q.dtype)
    wait_until_full(values, last)
    last_sums = start_sums(last_operand, values, last, sums)
    last_passage = passages.index(GROUP * CONFIG.passages + (last & (CONFIG.passages - 1)))
    _stage_probs(last_passage, _unboosted(last_operand, CONFIG.boost), CONFIG.passages - 1)
    _store_probs(probs, last_passage, task, first_query, end - CONFIG.keys)
    sums = finish_sums(last_sums, last_operand, values, last)
    if CONFIG.causal:
        _stage_probs(last_passage, gl.zeros_like(last_operand), 0)
        for hidden in range(0, problem.k_len - (end - task.start), CONFIG.keys):
            _store_probs(probs, last_passage, task, first_query, hidden + gl.where(hidden < task.start, 0, end - task.start))
    return sums * UNBOOST


@gluon.jit
def _attend(problem, tasks, paired, out, probs, queries, keys, values, passages, turns, GROUP: gl.constexpr, CONFIG: gl.constexpr):
    index, q_step, step = uniform(gl.program_id(0) << paired), gl.to_tensor(GROUP), 0
    while index < uniform(tasks):
        task = _find_task(problem, index, paired, CONFIG)
        first_query, tiles = task.first_query + GROUP * GROUP_ROWS, uniform(task.tiles)
        rows, head = _logit_rows(problem, task, first_query, CONFIG), task.head.to(gl.int64)
        q = wait_until_full(queries, q_step)
        if probs is None:
            row_max, row_sum, sums = online_softmax(q, keys, values, None, step, tiles, rows, problem, None, CONFIG)
            sums *= for_each_row(normaliser(row_max, row_sum, problem.unit, problem.sinks, head), sums)
        else:
            task = Task(task.batch, task.head, task.first_query, task.start, tiles)
            row_max, row_sum, logits = _row_stats(q, keys, 2 * step, tiles, rows, problem, turns, step, GROUP, CONFIG)
            factor = normaliser(row_max, row_sum, problem.unit, problem.sinks, head)
            sums = _write_probs(
                q, keys, values, 2 * step + tiles, step, probs, passages, GROUP, task, first_query, rows, problem,
                row_max, factor, logits, CONFIG,
            )  # fmt: skip
        _store_output(out, sums, problem, task, first_query, queries, q_step, q, CONFIG)
        index, q_step, step = uniform(_next_task(index, paired)), q_step + CONFIG.warp_groups, step + tiles
    if probs is not None:
        tma.store_wait(0)


@gluon.jit
def _run(problem, tasks, paired, q, k, v, out, probs, passages, turns, CONFIG: gl.constexpr):
    queries, keys, values = allocate_rings(q.dtype, 1, CONFIG)
    PASSES: gl.constexpr = 1 if probs is None else 2
    G0: gl.constexpr = 0
    G1: gl.constexpr = 1
    gl.warp_specialize([
        (_attend, (problem, tasks, paired, out, probs, queries, keys, values, passages, turns, G0, CONFIG)),
        (_attend, (problem, tasks, paired, out, probs, queries, keys, values, passages, turns, G1, CONFIG)),
        (_load, (problem, tasks, paired, q, k, v, queries, keys, values, PASSES, CONFIG)),
    ], [4, 1], [232, 40])


@gluon.jit(do_not_specialize=["tasks", "paired"])
def hopper_attention_kernel(problem, tasks, paired, q, k, v, out, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _run(problem, tasks, paired, q, k, v, out, None, None, None, CONFIG)


@gluon.jit(do_not_specialize=["tasks", "paired"])
def hopper_attention_probs_kernel(
    problem, tasks, paired, q, k, v, out, probs, CONFIG: gl.constexpr, OVERLAP: gl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    turns = allocate_barriers(2, 1, CONFIG.turns > 0)
    passages = allocate_tiles(q.dtype, CONFIG.warp_groups * CONFIG.passages, GROUP_ROWS, CONFIG.keys)
    _run(problem, tasks, paired, q, k, v, out, probs, passages, turns, CONFIG)
