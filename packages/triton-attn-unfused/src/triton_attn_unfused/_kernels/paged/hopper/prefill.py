"""The kernel for tiles of many rows on Hopper.

Four warps gather queries, keys and values into rings, with zeros for padding, and turn fp8 into q's dtype on the way.
Each of two warp groups attends with 64 of a task's rows. Tasks differ in length, so each program takes the next from a
counter when it has loaded its last.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime.device_fp8 import decode
from ...._runtime.device_functions import wait_for_earlier_kernels
from ...._runtime.device_gluon import BY_THREAD, UNSWIZZLED_2D, arrive_together, copy_vectors, uniform
from ...._runtime.device_pages import slot_offsets
from ...cache_rows import scale_of
from ...hopper.buffers import allocate_numbers, least
from ...hopper.layouts import rows_layout
from ...hopper.rings import (
    FIRST_GROUP,
    GROUP_ROWS,
    SECOND_GROUP,
    WARP_GROUPS,
    allocate_rings,
    buffer_of,
    release,
    stage_of,
    wait_until_free,
    wait_until_full,
)
from ...hopper.softmax import online_softmax, own_rows, times_each_row, to_store_layout_and_release
from ...vectors import query_pointers
from ...warp_group_tiles import FP8_PREFILL_REGISTERS, PREFILL_REGISTERS
from ..results import end_task, store_output, store_partial
from ..tasks import TAKEN, head_starts, key_tiles, load_pages, load_task, rows_at, slots_in, task_bounds

_REGISTERS, _FP8_REGISTERS = map(gl.constexpr, (PREFILL_REGISTERS, FP8_PREFILL_REGISTERS))


@gluon.jit
def _find_task(problem, tasks_ptr, index, CONFIG: gl.constexpr):
    """The task, the key head, and how many tiles of keys it has."""
    task = load_task(tasks_ptr, index // problem.kv_heads)
    return task, (index % problem.kv_heads).to(gl.int64), uniform(key_tiles(task, CONFIG.keys))


@gluon.jit
def _publish(full):
    async_copy.mbarrier_arrive(full)  # holds the phase back until this thread's copies have landed
    arrive_together(full)


@gluon.jit
def _announce(index, place, full):
    """Publish a buffer of queries with the index of their task. One past the last tells the warp group to stop."""
    place.store(index + gl.arange(0, 1, BY_THREAD))
    _publish(full)


@gluon.jit
def _next_task(queries, indices, q_step):
    wait_until_full(queries, q_step)
    return uniform(least(indices.index(stage_of(queries, q_step))))


@gluon.jit
def _fetch(buffer, cache, head_ptr, slot):
    copy_vectors(buffer, head_ptr + slot_offsets(slot, cache.pages), slot >= 0, cache.DIM)
    async_copy.commit_group()


@gluon.jit
def _fill(ring, step, codes, cache, head_ptr, slot, next_slot):
    """Return the barrier to publish it at. fp8 `codes` are fetched a tile ahead, keys' and values' in turn."""
    if cache.scaling is None:
        buffer, full = wait_until_free(ring, step)
        _fetch(buffer, cache, head_ptr, slot)
    else:
        async_copy.wait_group(1)
        tile = codes.load(slot.type.layout.parent)
        _fetch(codes, cache, head_ptr, next_slot)
        buffer, full = wait_until_free(ring, step)
        buffer.store(decode(tile, cache.scaling.FORMAT).to(buffer.dtype))
    return full


@gluon.jit
def _load(problem, tasks_ptr, tasks, queries, keys, values, real, indices, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    ROWS: gl.constexpr = gl.SliceLayout(1, rows_layout(8, 8, 4))
    CODES: gl.constexpr = gl.SliceLayout(1, rows_layout(16, 4 if CONFIG.v_block == 64 else 8, 4))
    k_codes = gl.allocate_shared_memory(gl.uint8, [KEYS, CONFIG.dim_block], UNSWIZZLED_2D)
    v_codes = gl.allocate_shared_memory(gl.uint8, [KEYS, CONFIG.v_block], UNSWIZZLED_2D)
    index, q_step, step = gl.program_id(0), 0, 0
    while index < tasks:
        task, kv_head, tiles = _find_task(problem, tasks_ptr, index, CONFIG)
        key = task.start // KEYS * KEYS + gl.arange(0, KEYS, ROWS if problem.k_cache.scaling is None else CODES)
        page, next_page = load_pages(problem, task, key), load_pages(problem, task, key + KEYS)
        for group in gl.static_range(WARP_GROUPS):
            member = group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, ROWS)
            rows = rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, CONFIG.rows)
            buffer, full = wait_until_free(queries, q_step + group)
            copy_vectors(buffer, query_pointers(problem.q, rows), rows.exists, CONFIG.dim)
            _announce(index, indices.index(stage_of(queries, q_step + group)), full)

        slot = slots_in(page, problem, task, key)
        k_ptr, v_ptr = head_starts(problem, task, kv_head)
        if problem.k_cache.scaling is not None:
            async_copy.wait_group(0)  # the last task's fetch past its end writes zeros to the same place
            _fetch(k_codes, problem.k_cache, k_ptr, slot)
            _fetch(v_codes, problem.v_cache, v_ptr, slot)
        for tile in range(tiles):
            key += KEYS
            next_slot, next_page = slots_in(next_page, problem, task, key), load_pages(problem, task, key + KEYS)
            k_full = _fill(keys, step + tile, k_codes, problem.k_cache, k_ptr, slot, next_slot)
            real.index(stage_of(keys, step + tile)).store((slot >= 0).to(gl.int32))
            _publish(k_full)
            _publish(_fill(values, step + tile, v_codes, problem.v_cache, v_ptr, slot, next_slot))
            slot = next_slot
        index = gl.num_programs(0) + gl.atomic_add(tasks_ptr + TAKEN, 1, sem="relaxed")
        q_step, step = q_step + WARP_GROUPS, step + tiles
    for group in gl.static_range(WARP_GROUPS):
        _announce(index, indices.index(stage_of(queries, q_step + group)), wait_until_free(queries, q_step + group)[1])
    async_copy.wait_group(0)


@gluon.jit
def _places_of(tile, problem, task, kv_head, GROUP: gl.constexpr, CONFIG: gl.constexpr):
    """The rows and the columns of a warp group's result."""
    member = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, tile.type.layout))
    rows = rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, CONFIG.rows)
    return rows, gl.arange(0, CONFIG.v_block, gl.SliceLayout(0, tile.type.layout))


@gluon.jit
def _attend(
    problem,
    tasks_ptr,
    tasks,
    partials,
    results,
    queries,
    keys,
    values,
    real,
    indices,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
):
    q_step, step = gl.to_tensor(GROUP), 0
    index = _next_task(queries, indices, q_step)
    while index < uniform(tasks):
        task, kv_head, tiles = _find_task(problem, tasks_ptr, index, CONFIG)
        rows = rows_at(
            task, kv_head, problem.kv_heads, GROUP * GROUP_ROWS + own_rows(CONFIG), CONFIG.group, CONFIG.rows
        )
        bounds, k_scale = task_bounds(problem, task, rows, CONFIG), scale_of(problem.k_cache, kv_head)
        q = buffer_of(queries, q_step)
        row_max, row_sum, acc = online_softmax(q, keys, values, step, tiles, bounds, problem, CONFIG, real, k_scale)
        factor = end_task(problem, partials, results, task, kv_head, rows, row_max, row_sum, CONFIG.v_dim)
        acc = times_each_row(acc, factor)
        if task.splits > 1:
            release(queries, q_step)
            partial_rows, partial_column = _places_of(acc, problem, task, kv_head, GROUP, CONFIG)
            store_partial(problem, partials, task, kv_head, partial_rows, acc, partial_column, CONFIG.v_dim)
        else:
            vectors = to_store_layout_and_release(acc, queries, q_step)
            out_rows, out_column = _places_of(vectors, problem, task, kv_head, GROUP, CONFIG)
            store_output(results.out, out_rows, vectors, out_column, CONFIG.v_dim)
        q_step, step = q_step + WARP_GROUPS, step + tiles
        index = _next_task(queries, indices, q_step)


@gluon.jit
def hopper_paged_prefill_kernel(problem, tasks_ptr, partials, results, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    tasks = gl.load(tasks_ptr) * problem.kv_heads
    queries, keys, values = allocate_rings(problem.q.ptr.dtype.element_ty, CONFIG)
    real = allocate_numbers(gl.int32, CONFIG.stages, CONFIG.keys)
    indices = allocate_numbers(gl.int32, queries.buffers.shape[0], 1)
    REGISTERS: gl.constexpr = _REGISTERS if problem.k_cache.scaling is None else _FP8_REGISTERS
    gl.warp_specialize(
        [
            (_load, (problem, tasks_ptr, tasks, queries, keys, values, real, indices, CONFIG)),
            (_attend, (problem, tasks_ptr, tasks, partials, results, queries, keys, values, real, indices,
                       FIRST_GROUP, CONFIG)),
            (_attend, (problem, tasks_ptr, tasks, partials, results, queries, keys, values, real, indices,
                       SECOND_GROUP, CONFIG)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )  # fmt: skip
