"""The warps that walk a query's slots, and fill shared memory with q and with those rows of the cache."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...cache_rows import is_real_slot
from ...hopper.mla.loads import by_row, by_thread, copy_q, fetch_tile, fill_stage, publish_stage
from ...hopper.mla.pipeline import KEYS
from ...hopper.mla.row_formats import allocate_staging
from ..slots import UNSCANNED_TILES, load_count, slots_of, split_bounds
from ..tiles import HOPPER_SCAN
from .tasks import find_task

_SCAN = gl.constexpr(HOPPER_SCAN)


class Span(NamedTuple):
    """A task's slots in one source."""

    slots_ptr: Any
    count: Any
    tiles: Any
    slot: Any  # the first tile's
    next_slot: Any


@gluon.jit
def _load_slots(slots_ptr, stride, first, count, column):
    first_ptr = slots_ptr + gl.cast(first, gl.int64) * stride
    return gl.load(first_ptr + column.to(gl.int64) * stride, mask=column < count - first, other=-1)


@gluon.jit
def _end_of_real_slots(slots_ptr, stride, count, num_slots):
    """From where the slots are only padding, as they are for a context shorter than k."""
    end, column = 0, by_thread(_SCAN)
    for first in range(0, count, _SCAN):
        real = is_real_slot(_load_slots(slots_ptr, stride, first, count, column), num_slots)
        end = gl.max(gl.where(real, first + column + 1, end), 0)
    return end


@gluon.jit
def _copy_q(q, task, shared, step, CONFIG: gl.constexpr):
    member = by_row(CONFIG.heads)
    q_ptr = q.ptr + task.query * q.query_stride + (task.first_head + member) * q.head_stride
    copy_q(q_ptr, member < task.heads, shared, step, CONFIG)


@gluon.jit
def _find_span(source, task, split_keys, SKIPS_PADDING: gl.constexpr):
    key, stride = by_row(KEYS), source.slots.column_stride
    start, stop = split_bounds(source.slots, task.split, split_keys)
    slots_ptr, count = slots_of(source.slots, task.query, task.kv_head) + start.to(gl.int64) * stride, stop - start
    slot, next_slot = _load_slots(slots_ptr, stride, 0, count, key), _load_slots(slots_ptr, stride, KEYS, count, key)
    if source.slots.counts is not None:  # the first slots did not wait for it
        count = gl.minimum(count, load_count(source.slots, task.query) - start)
        slot, next_slot = gl.where(key < count, slot, -1), gl.where(key < count - KEYS, next_slot, -1)
    elif SKIPS_PADDING and count > UNSCANNED_TILES * KEYS:
        count = _end_of_real_slots(slots_ptr, stride, count, source.k_cache.pages.num_slots)
    tiles = gl.cdiv(gl.maximum(count if SKIPS_PADDING else stop - start, 0), KEYS)
    return Span(slots_ptr, count, tiles, slot, next_slot)


@gluon.jit
def _load_source(source, span, tiles, later_tiles, q, task, shared, pairs, scales, step, CONFIG: gl.constexpr):
    """Return the next step. The first source is given `q` to load too."""
    if CONFIG.fetches_ahead and source.k_cache.ROW is not None:
        async_copy.wait_group(0)  # the last source's fetch past its end writes zeros to the same place
        fetch_tile(source.k_cache, task.kv_head, span.slot, pairs, scales)
    if q is not None:
        _copy_q(q, task, shared, step, CONFIG)
    async_copy.commit_group()  # `read_codes` waits for all groups but the last

    slot, next_slot, stride = span.slot, span.next_slot, source.slots.column_stride
    for tile in range(tiles):
        later_slot = _load_slots(span.slots_ptr, stride, (tile + 2) * KEYS, span.count, by_row(KEYS))
        is_real = fill_stage(source.k_cache, task.kv_head, shared, pairs, scales, step, slot, next_slot, CONFIG)
        publish_stage(shared, step, is_real, tiles - tile - 1 + later_tiles)
        slot, next_slot, step = next_slot, later_slot, step + 1
    return step


@gluon.jit
def load_tasks(problem, tasks, shared, SKIPS_PADDING: gl.constexpr, CONFIG: gl.constexpr):
    pairs, scales = allocate_staging(CONFIG.scale_words)
    step = 0
    for index in range(gl.program_id(0), tasks, gl.num_programs(0)):
        task, later = find_task(problem, index, CONFIG), 0
        main = _find_span(problem.sources.main, task, problem.split_keys, SKIPS_PADDING)
        if problem.sources.COUNT > 1:
            extra = _find_span(problem.sources.extra, task, problem.split_keys, SKIPS_PADDING)
            later = extra.tiles
        tiles = gl.maximum(main.tiles, 1 - later)  # the other warps end a task with its last tile, so it needs one
        step = _load_source(
            problem.sources.main, main, tiles, later, problem.q, task, shared, pairs, scales, step, CONFIG
        )
        if problem.sources.COUNT > 1:
            step = _load_source(problem.sources.extra, extra, later, 0, None, task, shared, pairs, scales, step, CONFIG)
