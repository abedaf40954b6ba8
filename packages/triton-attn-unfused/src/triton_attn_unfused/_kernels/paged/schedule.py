"""Cut a batch into tasks of like size. That happens on the GPU, so that one CUDA graph serves any lengths.

Requests with few rows and requests with many go to different kernels, so each kind has a schedule. A schedule lists
its tasks, and again the first split of each tile that has several, for the merge.

Every program reads all the requests three times: to add up their work, to choose how finely to split their keys, and
to write its own block of tasks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._checks import MAX_LENGTH
from ..._runtime.device_functions import Indices, load_entry, runtime_range, wait_for_earlier_kernels
from ..._runtime.plan import Unspecialized
from ..logits import visible_keys
from .tasks import RECORD, TAKEN, Task, query_range, store_tasks

_MAX_LENGTH = tl.constexpr(MAX_LENGTH)
_CHOICES = tl.constexpr(32)  # of how finely to split


class Batch(NamedTuple):
    """See `Requests`."""

    ends: Indices
    starts: Indices | None
    cu_seqlens: Indices | None
    requests: Unspecialized
    queries: Unspecialized
    queries_each: Unspecialized
    appended: Unspecialized
    capacity: Unspecialized
    window: Unspecialized
    lookahead: Unspecialized
    CAUSAL: bool
    GROUP: int


class Schedule(NamedTuple):
    tasks_ptr: Any
    max_tasks: Unspecialized  # the list for the merge follows so many
    max_partials: Unspecialized
    wave: Unspecialized  # the tasks that the GPU runs at once
    ROWS: int
    KEYS: int
    LEAST_ROWS: int  # of the requests that it takes
    ONE_TILE: bool  # it takes no request with more
    MIN_SPLIT_KEYS: int
    TASK_KEYS: int  # what a task costs besides its keys


@triton.jit
def _maximum(first, second):
    return tl.maximum(first, second)


@triton.jit
def _load(vector, index, exists, other):
    return load_entry(vector, index.to(tl.int64), mask=exists, other=other).to(tl.int64)


@triton.jit
def _owned_by(batch, entry):
    """How many queries `cu_seqlens[entry]` deals out, if it is in range. Past the last entry, all of them."""
    total = _load(batch.cu_seqlens, entry, (entry >= 0) & (entry <= batch.requests), -1)
    is_in_range = (total >= 0) & (total <= batch.queries)
    return tl.where(entry > batch.requests, batch.queries, tl.where(is_in_range, total, -1)).to(tl.int32)


@triton.jit
def _load_requests(batch, first, owned, BLOCK: tl.constexpr):
    """A block of requests, each as one task, and how many queries have an owner after them.

    Queries that `cu_seqlens` gives to no request, or gives out of order, go to one with no keys. That includes the
    requests -1 and `batch.requests`. So every query has exactly one owner, whatever `cu_seqlens` holds.
    """
    request = first + tl.arange(0, BLOCK)
    exists = (request >= 0) & (request < batch.requests)
    end = tl.minimum(tl.maximum(_load(batch.ends, request, exists, 0), -_MAX_LENGTH), _MAX_LENGTH)
    shift = end * 0 if batch.starts is None else _load(batch.starts, request, exists, 0)
    end = tl.minimum(end + batch.appended, _MAX_LENGTH)
    if batch.cu_seqlens is not None:
        low, high = _owned_by(batch, request), _owned_by(batch, request + 1)
        first_query = tl.maximum(tl.associative_scan(low, 0, _maximum), owned)
        q_len = tl.maximum(high - first_query, 0)
        exists, owned = exists & (low == first_query), tl.max(first_query)
    else:
        first_query, q_len = request * batch.queries_each, tl.where(exists, batch.queries_each, 0)
    exists &= (shift >= 0) & (shift < end)
    shift, end, zero = tl.where(exists, shift, 0).to(tl.int32), tl.where(exists, end, 0).to(tl.int32), request * 0
    stored = tl.maximum(tl.minimum(end, batch.capacity) - shift, 0)
    request = tl.where(exists, request, 0)
    return Task(request, first_query, q_len, end - shift - q_len, shift, zero, stored, zero, zero, zero), owned


@triton.jit
def _work(batch, schedule, requests):
    """Each request's tiles of rows in this schedule, and about how many keys each tile sees."""
    rows = requests.q_len.to(tl.int64) * batch.GROUP
    tiles = tl.where(rows >= schedule.LEAST_ROWS, (rows + schedule.ROWS - 1) // schedule.ROWS, 0).to(tl.int32)
    if schedule.ONE_TILE:
        tiles = tl.where(tiles == 1, 1, 0)
    keys = requests.end if batch.window is None else tl.minimum(requests.end, batch.window)
    return tiles, keys.to(tl.float32)


@triton.jit
def _splits(keys, density, schedule):
    return tl.maximum(tl.minimum(tl.ceil(keys * density), tl.floor(keys * (1.0 / schedule.MIN_SPLIT_KEYS))), 1.0)


@triton.jit
def _choose_density(batch, schedule, BLOCK: tl.constexpr):
    """Splits per key: a request with n keys gets about n times this many.

    The candidates run from no splits to about four waves, and the one with the least estimated time is taken.
    """
    total, owned = 0.0, 0
    for first in runtime_range(-1, batch.requests + 1, BLOCK):
        requests, owned = _load_requests(batch, first, owned, BLOCK)
        tiles, keys = _work(batch, schedule, requests)
        total += tl.sum(tiles.to(tl.float32) * keys)

    choice, wave = tl.arange(0, _CHOICES), schedule.wave.to(tl.float32)
    # Ten steps to each doubling. Step 11 is just under one wave, so that rounding never adds a split to an even share.
    density = tl.where(choice == 0, 0.0, tl.exp2((choice - 11.02) * 0.1) * wave / tl.maximum(total, 1.0))
    zeros = tl.zeros([_CHOICES], tl.float32)
    tasks, partials, longest, owned = zeros, zeros, zeros, 0
    for first in runtime_range(-1, batch.requests + 1, BLOCK):
        requests, owned = _load_requests(batch, first, owned, BLOCK)
        tiles, keys = _work(batch, schedule, requests)
        keys = tl.where(tiles > 0, keys, 0.0)[:, None]
        splits = _splits(keys, density[None, :], schedule)
        each = splits * tiles.to(tl.float32)[:, None]
        tasks, partials = tasks + tl.sum(each, 0), partials + tl.sum(tl.where(splits > 1, each, 0.0), 0)
        longest = tl.maximum(longest, tl.max(keys / splits, 0))
    waves = tl.ceil((tasks - 0.5) / wave)
    time = (waves - 1) * total / tl.maximum(tasks, 1.0) + longest + waves * schedule.TASK_KEYS
    best = tl.argmin(tl.where(partials <= schedule.max_partials, time, float("inf")), 0)
    return tl.sum(tl.where(choice == best, density, 0.0))


@triton.jit
def _task_of(batch, schedule, requests, owner, place, tiles, splits, first_partial):
    """The task at each place among those of its owner. Tiles that see the same keys are neighbours, for L2's sake."""
    q_len, offset = tl.gather(requests.q_len, owner, 0), tl.gather(requests.offset, owner, 0)
    # Under a causal mask the later queries have the most work, which is best started early.
    split, tile = place // tiles, tiles - 1 - place % tiles
    lowest, highest = query_range(q_len, tile, batch.GROUP, schedule.ROWS)
    ahead, stored = offset + batch.lookahead, tl.gather(requests.end, owner, 0)
    start, end = visible_keys(lowest + ahead, highest + ahead, stored, batch.window, batch.CAUSAL, 1)
    start = tl.minimum(start, end)
    base = start // schedule.KEYS * schedule.KEYS
    size = tl.cdiv(end - base, splits * schedule.KEYS) * schedule.KEYS
    low, high = base + split * size, base + (split + 1) * size
    return Task(
        tl.gather(requests.request, owner, 0), tl.gather(requests.first_query, owner, 0), q_len, offset,
        tl.gather(requests.shift, owner, 0), tl.maximum(start, low), tl.minimum(end, high), tile, splits,
        first_partial + tile * splits + split,
    )  # fmt: skip


@triton.jit
def _write_tasks(batch, schedule, block, TASKS: tl.constexpr, BLOCK: tl.constexpr):
    density = _choose_density(batch, schedule, BLOCK)
    index, merges_ptr = block * TASKS + tl.arange(0, TASKS), merge_list(schedule)
    tasks, partials, merges, owned = 0, 0, 0, 0
    for first in runtime_range(-1, batch.requests + 1, BLOCK):
        requests, owned = _load_requests(batch, first, owned, BLOCK)
        tiles, keys = _work(batch, schedule, requests)
        splits = _splits(keys, density, schedule).to(tl.int32)
        each_tasks, each_merges = tiles * splits, tl.where(splits > 1, tiles, 0)
        ends, next_tasks = tasks + tl.cumsum(each_tasks, 0), tasks + tl.sum(each_tasks)
        if (tasks < (block + 1) * TASKS) & (next_tasks > block * TASKS):
            is_here = (index >= tasks) & (index < next_tasks)
            owner = tl.minimum(tl.sum((ends[:, None] <= index[None, :]).to(tl.int32), 0), BLOCK - 1)
            place = tl.maximum(index - tl.gather(ends - each_tasks, owner, 0), 0)
            # Both counts are small, so one running total holds them.
            packed = each_merges * 65536 + each_merges * splits
            earlier = tl.gather(tl.cumsum(packed, 0) - packed, owner, 0)
            own_tiles, own_splits = tl.maximum(tl.gather(tiles, owner, 0), 1), tl.gather(splits, owner, 0)
            task = _task_of(batch, schedule, requests, owner, place, own_tiles, own_splits, partials + earlier % 65536)
            store_tasks(schedule.tasks_ptr, index, task, is_here)
            is_merged = is_here & (own_splits > 1) & (place < own_tiles)
            store_tasks(merges_ptr, merges + earlier // 65536 + place, task, is_merged)
        tasks, partials, merges = next_tasks, partials + tl.sum(each_merges * splits), merges + tl.sum(each_merges)
    if block == 0:
        tl.store(schedule.tasks_ptr, tasks)
        tl.store(schedule.tasks_ptr + TAKEN, 0)
        tl.store(merges_ptr, merges)


@triton.jit
def merge_list(schedule):
    return schedule.tasks_ptr + (schedule.max_tasks.to(tl.int64) + 1) * RECORD


@triton.jit
def _write_requests(batch, requests_ptr, BLOCK: tl.constexpr):
    owned = 0
    for first in runtime_range(-1, batch.requests + 1, BLOCK):
        requests, owned = _load_requests(batch, first, owned, BLOCK)
        index = first + tl.arange(0, BLOCK)
        store_tasks(requests_ptr, index, requests, (index >= 0) & (index < batch.requests))


@triton.jit
def paged_schedule_kernel(
    batch, schedule, other_schedule, requests_ptr, TASKS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """Given `requests_ptr`, it also lists each request there, as one task."""
    wait_for_earlier_kernels(OVERLAP)
    blocks = tl.cdiv(schedule.max_tasks, TASKS)
    if tl.program_id(0) < blocks:
        _write_tasks(batch, schedule, tl.program_id(0), TASKS, BLOCK)
    elif other_schedule is not None:
        _write_tasks(batch, other_schedule, tl.program_id(0) - blocks, TASKS, BLOCK)
    if requests_ptr is not None and tl.program_id(0) == 0:
        _write_requests(batch, requests_ptr, BLOCK)
