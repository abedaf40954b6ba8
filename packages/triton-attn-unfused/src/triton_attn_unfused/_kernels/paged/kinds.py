"""The one or two kinds of request in a call, by their number of rows: each kind's kernel, grid and scratch."""

from dataclasses import dataclass

import torch

from ..._paged import PagedCall
from ..._runtime.gpu import multiprocessors
from ..._runtime.plan import Launch, scratch
from ..._runtime.sizes import ceil_div, maximum, minimum
from ..partials import partial_width
from . import tiles
from .choices import choose_kernel, group_of
from .results import Partials, Results
from .schedule import Schedule
from .tasks import RECORD_SIZE, Problem
from .tiles import FEW_ROWS, MergeConfig


@dataclass
class Kind:
    """Requests with few rows, or those with many: their kernel and their schedule."""

    call: PagedCall
    many_rows: bool
    is_alone: bool  # it takes every request

    def __post_init__(self) -> None:
        call, requests, queries = self.call, self.call.requests, self.call.q.shape[0]
        self.kv_heads, self.group, self.choice = call.keys.kv_heads, group_of(call), choose_kernel(call, self.many_rows)
        rows, least_rows = self.choice.config.rows, 1 if self.is_alone or not self.many_rows else FEW_ROWS + 1
        if requests.cu_seqlens is None:
            row_tiles = requests.num_requests * ceil_div(requests.queries_each * self.group, rows)
        else:  # two more requests own the queries that are left over
            owners = minimum(requests.num_requests + 2, queries // ceil_div(least_rows, self.group))
            row_tiles = queries * self.group // rows * self.many_rows + owners
        # The host cannot see the lengths, so every size from here on is the most that the schedule can need.
        wave = max(self.choice.resident * multiprocessors(call.q.device) // self.kv_heads, 1)
        costs = tiles.split_costs(self.many_rows, self.choice.config.v_dim)
        most_splits = maximum(requests.capacity(call.keys) // costs.least, 1)
        partials = minimum(tiles.most_partials(wave, row_tiles, self.many_rows), row_tiles * most_splits)
        partials = 0 if call.batch_invariant else maximum(partials, 2)  # or a short table would need a plan of its own
        tasks, self.merges = minimum(row_tiles + partials, row_tiles * most_splits), minimum(row_tiles, partials // 2)
        name = "many" if self.many_rows else "few"
        self.schedule = Schedule(
            tasks_ptr=scratch(f"{name}_tasks", (tasks + self.merges + 2) * RECORD_SIZE, torch.int32),
            max_tasks=tasks,
            max_partials=partials,
            wave=wave,
            ROWS=rows,
            KEYS=self.choice.config.keys,
            LEAST_ROWS=least_rows,
            ONE_TILE=not self.many_rows,
            MIN_SPLIT_KEYS=costs.least,
            TASK_KEYS=costs.task,
        )
        width = partial_width(self.choice.config.v_dim)
        floats = partials * self.kv_heads * rows * width
        self.partials = Partials(scratch(f"{name}_partials", floats, torch.float32), rows, width)

    def attend(self, problem: Problem, results: Results) -> Launch:
        programs, choice = self.schedule.max_tasks * self.kv_heads, self.choice
        return Launch(
            choice.kernel,
            minimum(programs, multiprocessors(self.call.q.device)) if choice.is_persistent else programs,
            problem=problem,
            tasks_ptr=self.schedule.tasks_ptr,
            partials=self.partials,
            results=results,
            CONFIG=choice.config,
            **choice.options,
        )

    def merging(self) -> tuple[MergeConfig, int]:
        """The merge's configuration, and its programs."""
        requests, rows = self.call.requests, self.choice.config.rows
        if requests.cu_seqlens is None and requests.queries_each == 1:
            rows = min(rows, self.group)
        many_splits = not self.many_rows and tiles.MANY_SPLITS * requests.num_requests < self.schedule.wave
        config = tiles.merge_config(self.group, self.choice.config.v_dim, rows, bool(many_splits))
        return config, self.merges * self.kv_heads * config.row_blocks * config.column_blocks


def kinds_of(call: PagedCall) -> list[Kind]:
    requests, group = call.requests, group_of(call)
    if call.batch_invariant or group > FEW_ROWS:  # then a query gets the same tile whatever comes with it
        return [Kind(call, many_rows=True, is_alone=True)]
    if requests.cu_seqlens is None:
        return [Kind(call, many_rows=bool(requests.queries_each * group > FEW_ROWS), is_alone=True)]
    return [Kind(call, many_rows=False, is_alone=False), Kind(call, many_rows=True, is_alone=False)]
