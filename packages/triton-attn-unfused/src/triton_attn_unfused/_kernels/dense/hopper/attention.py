"""The kernels. One warp loads, and each of two warp groups attends with 64 of a task's queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...._runtime.device_functions import wait_for_earlier_kernels
from ...._runtime.device_gluon import uniform
from ...hopper.buffers import allocate_tiles
from ...hopper.rings import FIRST_GROUP, GROUP_ROWS, SECOND_GROUP, WARP_GROUPS, allocate_rings, wait_until_full
from ...hopper.softmax import online_softmax, own_rows, times_each_row, to_store_layout_and_release
from ...logits import LogitRows
from ...online_softmax import normalizer_of, store_stats
from ...vectors import vector_pointers
from ...warp_group_tiles import DENSE_LOADING_REGISTERS, DENSE_REGISTERS
from .probs import write_probs
from .tasks import Task, find_task, first_index, load_tiles, next_index

_REGISTERS, _LOADING_REGISTERS = map(gl.constexpr, (DENSE_REGISTERS, DENSE_LOADING_REGISTERS))


@gluon.jit
def _logit_rows(problem, task, CONFIG: gl.constexpr):
    lowest, slope = task.first_query + problem.offset, 0
    position, highest = lowest + own_rows(CONFIG), lowest + GROUP_ROWS - 1
    if problem.alibi is not None:
        slope = gl.load(problem.alibi.ptr + task.head.to(gl.int64) * problem.alibi.stride + 0 * position).to(gl.float32)
    return LogitRows(problem.k_len, position, position, lowest, highest, slope, task.start, 0, 0, 0, 0, 0)


@gluon.jit
def _store_output(out, vectors, problem, task, CONFIG: gl.constexpr):
    query = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, vectors.type.layout))[:, None]
    column = gl.arange(0, CONFIG.v_block, gl.SliceLayout(0, vectors.type.layout))[None, :]
    out_ptr = vector_pointers(out, task.batch.to(gl.int64), task.first_query.to(gl.int64), task.head.to(gl.int64))
    out_ptr += query.to(gl.int64) * out.seq_stride + column.to(gl.int64) * out.dim_stride
    gl.store(out_ptr, vectors, mask=(query < problem.q_len - task.first_query) & (column < CONFIG.v_dim))


@gluon.jit
def _attend(
    problem,
    tasks,
    paired,
    out,
    stats_ptr,
    probs,
    queries,
    keys,
    values,
    staging,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
):
    index, q_step, step = first_index(paired), gl.to_tensor(GROUP), 0
    while index < uniform(tasks):
        whole = find_task(problem, index, paired, CONFIG)
        task = Task(whole.batch, whole.head, whole.first_query + GROUP * GROUP_ROWS, whole.start, whole.tiles)
        rows, q = _logit_rows(problem, task, CONFIG), wait_until_full(queries, q_step)
        if probs is None:
            row_max, row_sum, acc = online_softmax(q, keys, values, step, task.tiles, rows, problem, CONFIG)
            normalizer = normalizer_of(row_max, row_sum, problem.unit, problem.sinks, task.head.to(gl.int64))
            acc = times_each_row(acc, normalizer)
            query, head = task.first_query + own_rows(CONFIG), task.batch * problem.kv_heads * CONFIG.group + task.head
            store_stats(
                stats_ptr, head.to(gl.int64) * problem.q_len + query, query < problem.q_len, row_max, normalizer
            )
        else:
            acc = write_probs(q, keys, values, step, probs, staging.index(GROUP), task, rows, problem, CONFIG)
        _store_output(out, to_store_layout_and_release(acc, queries, q_step), problem, task, CONFIG)
        index, q_step, step = next_index(index, paired), q_step + WARP_GROUPS, step + task.tiles
    if probs is not None:
        tma.store_wait(0)


@gluon.jit
def _run(problem, tasks, paired, q, k, v, out, stats_ptr, probs, staging, CONFIG: gl.constexpr):
    queries, keys, values = allocate_rings(q.dtype, CONFIG)
    PASSES: gl.constexpr = 1 if probs is None else 2
    gl.warp_specialize(
        [
            (
                _attend,
                (problem, tasks, paired, out, stats_ptr, probs, queries, keys, values, staging, FIRST_GROUP, CONFIG),
            ),
            (
                _attend,
                (problem, tasks, paired, out, stats_ptr, probs, queries, keys, values, staging, SECOND_GROUP, CONFIG),
            ),
            (load_tiles, (problem, tasks, paired, q, k, v, queries, keys, values, PASSES, CONFIG)),
        ],
        [4, 1],
        [_REGISTERS, _LOADING_REGISTERS],
    )


@gluon.jit(do_not_specialize=["tasks", "paired"])
def hopper_attention_kernel(
    problem, tasks, paired, q, k, v, out, stats_ptr, CONFIG: gl.constexpr, OVERLAP: gl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    _run(problem, tasks, paired, q, k, v, out, stats_ptr, None, None, CONFIG)


@gluon.jit(do_not_specialize=["tasks", "paired"])
def hopper_attention_probs_kernel(
    problem, tasks, paired, q, k, v, out, probs, CONFIG: gl.constexpr, OVERLAP: gl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    staging = allocate_tiles(q.dtype, WARP_GROUPS, GROUP_ROWS, CONFIG.keys)  # for probabilities on their way out
    _run(problem, tasks, paired, q, k, v, out, None, probs, staging, CONFIG)
