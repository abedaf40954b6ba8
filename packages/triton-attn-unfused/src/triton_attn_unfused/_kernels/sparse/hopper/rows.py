"""The warps that fill shared memory with q and with rows of the cache. They alone know slots and row formats.

For each tile they wait until a stage is free, put 64 rows there in q's dtype, with zeros for padding, and mark which
of them are real.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...._runtime.device_gluon import arrive_together, copy_vectors
from ..rows import SCANNED_TILES, names_a_row
from .fp8_rows import allocate_fp8, decode_fp8, fetch_fp8, fetch_ropes, read_fp8
from .pipeline import KEYS, LATENT_DIM, find_task, rows_layout, wait_until_served

_SCAN = gl.constexpr(2048)


@gluon.jit
def _by_row(COUNT: gl.constexpr):
    """An `arange` over rows that are to be copied. Eight threads take a 128-byte line."""
    return gl.arange(0, COUNT, gl.SliceLayout(1, rows_layout(8, 8, gl.num_warps())))


@gluon.jit
def _by_thread(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _copy_rows(latents, ropes, row_ptr, exists, HAS_ROPE: gl.constexpr):
    copy_vectors(latents, row_ptr, exists)
    if HAS_ROPE:
        copy_vectors(ropes, row_ptr + LATENT_DIM, exists)


@gluon.jit
def _load_slots(slots_ptr, stride, first, count, column):
    first_ptr = slots_ptr + gl.cast(first, gl.int64) * stride
    return gl.load(first_ptr + column.to(gl.int64) * stride, mask=column < count - first, other=-1)


@gluon.jit
def _end_of_real_slots(slots_ptr, stride, count, num_slots):
    """From where the slots are only padding, as they are for a context shorter than k."""
    end, column = 0, _by_thread(_SCAN)
    for first in range(0, count, _SCAN):
        real = names_a_row(_load_slots(slots_ptr, stride, first, count, column), num_slots)
        end = gl.max(gl.where(real, first + column + 1, end), 0)
    return end


@gluon.jit
def _copy_q(q, task, shared, step, CONFIG: gl.constexpr):
    """For the task that starts at `step`, whose `loaded` barrier waits for these copies too."""
    member = _by_row(CONFIG.heads)
    q_ptr = q.ptr + task.query * q.query_stride + (task.first_head + member) * q.head_stride
    wait_until_served(shared, step - 2)  # so that `weighed` is at most one step behind, as its one bit of phase needs
    mbarrier.wait(shared.weighed.index(0), (step - 1) & 1)
    _copy_rows(shared.q_latent.index(0), shared.q_rope.index(0), q_ptr, member < task.heads, CONFIG.has_rope)
    async_copy.commit_group()


@gluon.jit
def _locate(problem, task, slot):
    cache = problem.k_cache
    row_ptr = cache.ptr + task.kv_head * cache.head_stride + slot.to(gl.int64) * cache.SLOT_STRIDE
    return row_ptr, names_a_row(slot, problem.slots.num_slots)


@gluon.jit
def _fill_stage(problem, task, shared, fp8_pairs, fp8_scales, step, slot, next_slot, CONFIG: gl.constexpr):
    """Start a tile's rows on their way, and return which are real."""
    latents, ropes = shared.latents.index(step & 1), shared.ropes.index(step & 1)
    row_ptr, real = _locate(problem, task, slot)
    if not CONFIG.fp8:
        wait_until_served(shared, step - 2)
        _copy_rows(latents, ropes, row_ptr, real, CONFIG.has_rope)
    elif CONFIG.fetches_ahead:
        groups = read_fp8(fp8_pairs, fp8_scales)
        next_ptr, next_real = _locate(problem, task, next_slot)
        fetch_fp8(fp8_pairs, fp8_scales, next_ptr, next_real)
        wait_until_served(shared, step - 2)
        fetch_ropes(ropes, row_ptr, real)
        decode_fp8(latents, groups)
    else:  # there is no room but the stage itself
        pairs = latents.slice(0, LATENT_DIM // 2, dim=1)
        wait_until_served(shared, step - 2)
        fetch_fp8(pairs, fp8_scales, row_ptr, real)
        fetch_ropes(ropes, row_ptr, real)
        decode_fp8(latents, read_fp8(pairs, fp8_scales))
    return real


@gluon.jit
def load_rows(problem, tasks, shared, SKIPS_PADDING: gl.constexpr, CONFIG: gl.constexpr):
    slots, key, step = problem.slots, _by_row(KEYS), 0
    fp8_pairs, fp8_scales = allocate_fp8()
    for index in range(gl.program_id(0), tasks, gl.num_programs(0)):
        task = find_task(problem, index, CONFIG)
        start = task.split * problem.split_keys
        slots_ptr = slots.ptr + task.query * slots.row_stride + start.to(gl.int64) * slots.column_stride
        count = gl.minimum(problem.split_keys, slots.k - start)
        slot = _load_slots(slots_ptr, slots.column_stride, 0, count, key)
        next_slot = _load_slots(slots_ptr, slots.column_stride, KEYS, count, key)
        if SKIPS_PADDING and count > SCANNED_TILES * KEYS:
            count = _end_of_real_slots(slots_ptr, slots.column_stride, count, slots.num_slots)
        if CONFIG.fetches_ahead:
            async_copy.wait_group(0)  # the last task's fetch past its end writes zeros to the same place
            row_ptr, real = _locate(problem, task, slot)
            fetch_fp8(fp8_pairs, fp8_scales, row_ptr, real)
        _copy_q(problem.q, task, shared, step, CONFIG)

        tiles = gl.maximum(gl.cdiv(count, KEYS), 1)
        for tile in range(tiles):
            later_slot = _load_slots(slots_ptr, slots.column_stride, (tile + 2) * KEYS, count, key)
            is_real = _fill_stage(problem, task, shared, fp8_pairs, fp8_scales, step, slot, next_slot, CONFIG)
            async_copy.mbarrier_arrive(shared.loaded.index(step & 1), increment_count=False)
            shared.real.index(step & 1).store(is_real.to(gl.int32))
            shared.tiles_left.index(step & 1).store(_by_thread(1) + tiles - tile - 1)
            arrive_together(shared.loaded.index(step & 1))
            slot, next_slot, step = next_slot, later_slot, step + 1
