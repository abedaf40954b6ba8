"""Join the splits of each tile that the schedule lists for it."""

import triton
import triton.language as tl

from ..._runtime.device_functions import runtime_range, wait_for_earlier_kernels
from ..online_softmax import LOWEST_MAX, softmax_step
from ..partials import ROW_MAX, ROW_SUM
from .results import end_softmax, partial_pointers, store_output
from .schedule import merge_list
from .tasks import load_task, rows_at


@triton.jit
def _merge(schedule, partials, results, kv_heads, program, CONFIG: tl.constexpr):
    first_column, rest = program % CONFIG.column_blocks * CONFIG.columns, program // CONFIG.column_blocks
    member, rest = rest % CONFIG.row_blocks * CONFIG.rows + tl.arange(0, CONFIG.rows), rest // CONFIG.row_blocks
    kv_head, index = (rest % kv_heads).to(tl.int64), rest // kv_heads
    task = load_task(merge_list(schedule), index)
    if index < tl.load(merge_list(schedule)):
        rows = rows_at(task, kv_head, kv_heads, member, CONFIG.group, partials.ROWS)
        column = first_column + tl.arange(0, CONFIG.columns)
        row_max, row_sum = tl.full([CONFIG.rows], LOWEST_MAX, tl.float32), tl.zeros([CONFIG.rows], tl.float32)
        acc = tl.zeros([CONFIG.rows, CONFIG.columns], tl.float32)
        for first in runtime_range(0, task.splits, CONFIG.splits):
            split = first + tl.arange(0, CONFIG.splits)[None, :]
            partial_ptr = partial_pointers(partials, task.partial + split, kv_head, kv_heads, member[:, None])
            exists = rows.exists[:, None] & (split < task.splits)
            is_loaded = exists[:, :, None] & (column < CONFIG.v_dim)[None, None, :]
            each_acc = tl.load(partial_ptr[:, :, None] + column[None, None, :], mask=is_loaded, other=0)
            each_max = tl.load(partial_ptr + CONFIG.v_dim + ROW_MAX, mask=exists, other=float("-inf"))
            each_sum = tl.load(partial_ptr + CONFIG.v_dim + ROW_SUM, mask=exists, other=0)
            row_max, weights, rescale = softmax_step(each_max, row_max, results.unit)
            row_sum = row_sum * rescale + tl.sum(each_sum * weights, 1)
            acc = acc * rescale[:, None] + tl.sum(each_acc * weights[:, :, None], 1)
        normalizer = end_softmax(results, rows, tl.where(first_column == 0, rows.exists, False), row_max, row_sum)
        if CONFIG.v_dim:
            store_output(results.out, rows, acc * normalizer[:, None], column, CONFIG.v_dim)


@triton.jit(do_not_specialize=["kv_heads", "programs"])
def paged_merge_kernel(
    results, kv_heads, programs, schedule, partials, other_schedule, other_partials, CONFIG: tl.constexpr,
    OTHER_CONFIG: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The first `programs` take `schedule`."""
    wait_for_earlier_kernels(OVERLAP)
    if tl.program_id(0) < programs:
        _merge(schedule, partials, results, kv_heads, tl.program_id(0), CONFIG)
    elif other_schedule is not None:
        _merge(other_schedule, other_partials, results, kv_heads, tl.program_id(0) - programs, OTHER_CONFIG)
