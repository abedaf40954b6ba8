"""The warps that fill shared memory with q and with rows of the cache. They alone know slots and row formats.

For each tile they wait until a stage is free, put 64 rows there in q's dtype, with zeros for padding, and mark which
of them are real.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...._runtime.device_gluon import arrive_together, copy_vectors
from ...._runtime.device_pages import slot_offsets
from ...cache_rows import names_a_row
from ...hopper.layouts import rows_layout
from ..slots import SCANNED_TILES, load_count, slots_of, split_bounds
from .pipeline import KEYS, LATENT_DIM, find_task, wait_until_served
from .row_formats import allocate_staging, decode_codes, fetch_codes, fetch_ropes, read_codes

_SCAN = gl.constexpr(2048)


class Span(NamedTuple):
    """A task's slots in one source."""

    slots_ptr: Any
    count: Any
    tiles: Any
    slot: Any  # the first tile's
    next_slot: Any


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


@gluon.jit
def _find_span(source, task, split_keys, SKIPS_PADDING: gl.constexpr):
    key, stride = _by_row(KEYS), source.slots.column_stride
    start, stop = split_bounds(source.slots, task.split, split_keys)
    slots_ptr, count = slots_of(source.slots, task.query, task.kv_head) + start.to(gl.int64) * stride, stop - start
    slot, next_slot = _load_slots(slots_ptr, stride, 0, count, key), _load_slots(slots_ptr, stride, KEYS, count, key)
    if source.slots.counts is not None:  # the first slots did not wait for it
        count = gl.minimum(count, load_count(source.slots, task.query) - start)
        slot, next_slot = gl.where(key < count, slot, -1), gl.where(key < count - KEYS, next_slot, -1)
    elif SKIPS_PADDING and count > SCANNED_TILES * KEYS:
        count = _end_of_real_slots(slots_ptr, stride, count, source.k_cache.pages.num_slots)
    tiles = gl.cdiv(gl.maximum(count if SKIPS_PADDING else stop - start, 0), KEYS)
    return Span(slots_ptr, count, tiles, slot, next_slot)


@gluon.jit
def _locate(cache, task, slot):
    row_ptr = cache.ptr + task.kv_head * cache.head_stride + slot_offsets(slot, cache.pages)
    return row_ptr, names_a_row(slot, cache.pages.num_slots)


@gluon.jit
def _fetch(cache, task, slot, pairs, scales):
    row_ptr, real = _locate(cache, task, slot)
    fetch_codes(pairs, scales, row_ptr, real, slot, cache.pages, cache.ROW)


@gluon.jit
def _fill_stage(cache, task, shared, pairs, scales, step, slot, next_slot, CONFIG: gl.constexpr):
    """Start a tile's rows on their way, and return which are real."""
    latents, ropes = shared.latents.index(step & 1), shared.ropes.index(step & 1)
    row_ptr, real = _locate(cache, task, slot)
    if cache.ROW is None:
        wait_until_served(shared, step - 2)
        _copy_rows(latents, ropes, row_ptr, real, CONFIG.has_rope)
    elif CONFIG.fetches_ahead:
        codes, scale_words = read_codes(pairs, scales, cache.ROW)
        _fetch(cache, task, next_slot, pairs, scales)
        wait_until_served(shared, step - 2)
        fetch_ropes(latents, ropes, row_ptr, real, cache.ROW, CONFIG.has_rope)
        decode_codes(latents, codes, scale_words, cache.ROW)
    else:  # there is no room but the stage itself
        wait_until_served(shared, step - 2)
        _fetch(cache, task, slot, latents, scales)
        fetch_ropes(latents, ropes, row_ptr, real, cache.ROW, CONFIG.has_rope)
        codes, scale_words = read_codes(latents, scales, cache.ROW)
        decode_codes(latents, codes, scale_words, cache.ROW)
    return real


@gluon.jit
def _load_source(source, span, tiles, later_tiles, q, task, shared, pairs, scales, step, CONFIG: gl.constexpr):
    """Return the next step. The first source is given `q` to load too."""
    if CONFIG.fetches_ahead and source.k_cache.ROW is not None:
        async_copy.wait_group(0)  # the last source's fetch past its end writes zeros to the same place
        _fetch(source.k_cache, task, span.slot, pairs, scales)
    if q is not None:
        _copy_q(q, task, shared, step, CONFIG)
    async_copy.commit_group()  # `read_codes` waits for all groups but the last

    slot, next_slot, stride = span.slot, span.next_slot, source.slots.column_stride
    for tile in range(tiles):
        later_slot = _load_slots(span.slots_ptr, stride, (tile + 2) * KEYS, span.count, _by_row(KEYS))
        is_real = _fill_stage(source.k_cache, task, shared, pairs, scales, step, slot, next_slot, CONFIG)
        async_copy.mbarrier_arrive(shared.loaded.index(step & 1), increment_count=False)
        shared.real.index(step & 1).store(is_real.to(gl.int32))
        shared.tiles_left.index(step & 1).store(_by_thread(1) + (tiles - tile - 1 + later_tiles))
        arrive_together(shared.loaded.index(step & 1))
        slot, next_slot, step = next_slot, later_slot, step + 1
    return step


@gluon.jit
def load_rows(problem, tasks, shared, SKIPS_PADDING: gl.constexpr, CONFIG: gl.constexpr):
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
