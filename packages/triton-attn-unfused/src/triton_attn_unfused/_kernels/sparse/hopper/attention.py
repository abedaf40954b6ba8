"""The kernels, which take the arguments of their namesakes in `../attention.py` and the number of tasks.

A program has three kinds of warp: `load_tasks` brings the rows, `_weigh` takes their online softmax, and `_sum_values`
multiplies those weights by the rows' latents.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...._runtime.device_functions import LOG2_E, aligned, wait_for_earlier_kernels
from ...._runtime.device_gluon import arrive_together, barrier
from ...hopper.layouts import rows_layout, wgmma_layout
from ...hopper.mla.pipeline import KEYS, LATENT_DIM, allocate
from ...hopper.mla.products import (
    RESCALE_THRESHOLD,
    add_values,
    heads_first,
    pass_weights_on,
    tile_of_logits,
    times_each_head,
    zero_acc,
)
from ...online_softmax import base_2_normalizer_of, finite_or_zero, load_sinks, store_lse
from ...partials import ROW_MAX, ROW_SUM, WIDTH_STEP
from ..merge import LARGEST, TILE_MAXIMA
from ..slots import probs_columns
from .rows import load_tasks
from .tasks import find_task


@gluon.jit
def _weigh(problem, tasks, shared, lse_outputs, partials_ptr, width, probs_ptr, CONFIG: gl.constexpr):
    KEY_AXIS: gl.constexpr = 1 - CONFIG.head_axis
    LOGITS: gl.constexpr = wgmma_layout(4, 1, CONFIG.heads)
    BY_HEAD: gl.constexpr = gl.SliceLayout(KEY_AXIS, LOGITS)
    member, step = gl.arange(0, CONFIG.heads, BY_HEAD), 0
    for index in range(gl.program_id(0), tasks, gl.num_programs(0)):
        task = find_task(problem, index, CONFIG)
        head, row, exists = task.first_head + member, task.first_row + member, member < task.heads
        row_max = gl.full([CONFIG.heads], float("-inf"), gl.float32, BY_HEAD)
        # Summing over keys that lie in different warps takes barriers, so there it is left to the end.
        row_sums = gl.zeros([64, 1 if CONFIG.head_axis == 0 else CONFIG.heads], gl.float32, LOGITS)
        largest = row_max
        if partials_ptr is None:
            sink = load_sinks(problem.sinks, head, exists)
        else:
            partial_ptr = partials_ptr + (row * problem.splits + task.split) * width + LATENT_DIM

        tile, tiles_left = 0, 1
        while tiles_left > 0:
            logits, tiles_left = tile_of_logits(shared, step, problem.scale * LOG2_E, LOGITS, CONFIG)
            tile_max = gl.max(logits, KEY_AXIS)
            new_max = gl.where(tile_max - row_max > RESCALE_THRESHOLD, tile_max, row_max)
            shift = finite_or_zero(new_max)
            weights, rescale = gl.exp2(logits - gl.expand_dims(shift, KEY_AXIS)), gl.exp2(row_max - shift)
            narrow_weights = weights.to(shared.weights.dtype)
            pass_weights_on(shared, step, narrow_weights, rescale, CONFIG)
            added = gl.sum(weights, 1)[:, None] if CONFIG.head_axis == 0 else weights
            row_max, row_sums = new_max, row_sums * gl.expand_dims(rescale, KEY_AXIS) + added
            if CONFIG.keeps_largest:
                largest = gl.maximum(largest, tile_max)
            if probs_ptr is not None:
                first, end = probs_columns(problem.sources, task.split * problem.split_keys + tile * KEYS)
                key = gl.expand_dims(gl.arange(0, KEYS, gl.SliceLayout(CONFIG.head_axis, LOGITS)), CONFIG.head_axis)
                prob_ptr = gl.expand_dims(probs_ptr + row * problem.k, KEY_AXIS) + (first + key)
                gl.store(prob_ptr, narrow_weights, mask=gl.expand_dims(exists, KEY_AXIS) & (first + key < end))
                gl.store(partial_ptr + TILE_MAXIMA + tile, row_max, mask=exists)
            tile, step = tile + 1, step + 1

        row_sum = gl.sum(row_sums, KEY_AXIS)
        if partials_ptr is None:
            shared.normalizer.store(base_2_normalizer_of(row_max, row_sum, problem.sinks, sink))
            arrive_together(shared.finished.index(0))
            store_lse(lse_outputs, row, exists, row_max, row_sum, largest, problem.sinks, sink)
        else:
            gl.store(partial_ptr + ROW_MAX, row_max, mask=exists)
            gl.store(partial_ptr + ROW_SUM, row_sum, mask=exists)
            if CONFIG.keeps_largest:
                gl.store(partial_ptr + LARGEST, largest, mask=exists)


@gluon.jit
def _store_heads(first_ptr, head_stride, vectors, heads):
    LAYOUT: gl.constexpr = vectors.type.layout
    member = gl.arange(0, vectors.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, LATENT_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(first_ptr + member.to(gl.int64) * head_stride + column, vectors, mask=member < heads)


@gluon.jit
def _sum_values(problem, tasks, shared, out, partials_ptr, width, CONFIG: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    step, done_tasks = 0, 0
    for index in range(gl.program_id(0), tasks, gl.num_programs(0)):
        acc, tiles_left = zero_acc(CONFIG), 1
        while tiles_left > 0:
            acc, tiles_left = add_values(shared, step, acc, CONFIG)
            if partials_ptr is not None or tiles_left > 0:
                arrive_together(shared.free.index(step & 1))
            step += 1

        if partials_ptr is None:
            # The result passes through the last stage, so that each thread can store 16 bytes at a time.
            stage = (step - 1) & 1
            staging = shared.latents.index(stage).slice(0, CONFIG.heads)
            mbarrier.wait(shared.finished.index(0), done_tasks & 1)
            barrier()  # after every warp's last product
            staging.store(heads_first(times_each_head(acc, shared.normalizer, CONFIG).to(staging.dtype), CONFIG))
            barrier()
            vectors = staging.load(rows_layout(8, 32, WARPS))
            fence_async_shared()  # or Triton 3.9 puts one before every tile's product
            arrive_together(shared.free.index(stage))
            task, done_tasks = find_task(problem, index, CONFIG), done_tasks + 1
            out_ptr = out.ptr + task.query * out.query_stride + task.first_head * out.head_stride
            _store_heads(out_ptr, out.head_stride, vectors, task.heads)
        else:
            task, row_width = find_task(problem, index, CONFIG), aligned(width, WIDTH_STEP)
            partial_ptr = partials_ptr + (task.first_row * problem.splits + task.split) * row_width
            _store_heads(partial_ptr, problem.splits * row_width, heads_first(acc, CONFIG), task.heads)


@gluon.jit
def _attend(problem, tasks, out, lse_outputs, partials_ptr, width, probs_ptr, CONFIG: gl.constexpr):
    shared = allocate(problem.q.ptr.dtype.element_ty, CONFIG.heads, NORMALIZES=partials_ptr is None)
    SKIPS_PADDING: gl.constexpr = probs_ptr is None  # with probabilities, the zeros of padding must be written too
    gl.warp_specialize(
        [
            (load_tasks, (problem, tasks, shared, SKIPS_PADDING, CONFIG)),
            (_weigh, (problem, tasks, shared, lse_outputs, partials_ptr, width, probs_ptr, CONFIG)),
            (_sum_values, (problem, tasks, shared, out, partials_ptr, width, CONFIG)),
        ],
        CONFIG.warps,
        CONFIG.registers,
    )


@gluon.jit(do_not_specialize=["tasks"])
def hopper_sparse_attention_kernel(problem, tasks, out, lse_outputs, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend(problem, tasks, out, lse_outputs, None, None, None, CONFIG)


@gluon.jit(do_not_specialize=["tasks", "width"])
def hopper_sparse_split_kernel(problem, tasks, partials_ptr, width, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _attend(problem, tasks, None, None, partials_ptr, width, None, CONFIG)


@gluon.jit(do_not_specialize=["tasks", "width"])
def hopper_sparse_split_probs_kernel(
    problem, tasks, partials_ptr, width, probs_ptr, CONFIG: gl.constexpr, OVERLAP: gl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    _attend(problem, tasks, None, None, partials_ptr, width, probs_ptr, CONFIG)
