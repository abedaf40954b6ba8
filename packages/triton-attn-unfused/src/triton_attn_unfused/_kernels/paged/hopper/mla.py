"""The kernel for tiles of 64 rows and an MLA cache on Hopper, in any row format. Its logits are only scaled."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...._runtime.device_functions import LOG2_E, wait_for_earlier_kernels
from ...._runtime.device_gluon import arrive_together, uniform
from ...hopper.layouts import wgmma_layout
from ...hopper.mla.loads import by_row, copy_q, fill_stage, publish_stage
from ...hopper.mla.pipeline import KEYS, LATENT_DIM, allocate
from ...hopper.mla.products import (
    RESCALE_THRESHOLD,
    add_values,
    pass_weights_on,
    tile_of_logits,
    times_each_head,
    zero_acc,
)
from ...hopper.mla.row_formats import allocate_staging
from ...logits import logits_of
from ...online_softmax import LOWEST_MAX, weight_of
from ...vectors import query_pointers
from ..results import end_task, store_acc
from ..tasks import key_tiles, load_pages, load_task, rows_at, slots_in, task_bounds


@gluon.jit
def _load(problem, task, kv_head, shared, CONFIG: gl.constexpr, MLA: gl.constexpr):
    pairs, scales = allocate_staging(MLA.scale_words)
    key = task.start // KEYS * KEYS + by_row(KEYS)
    page, next_page = load_pages(problem, task, key), load_pages(problem, task, key + KEYS)
    rows = rows_at(task, kv_head, problem.kv_heads, by_row(CONFIG.rows), CONFIG.group, CONFIG.rows)
    copy_q(query_pointers(problem.q, rows), rows.exists, shared, 0, MLA)
    async_copy.commit_group()
    tiles = key_tiles(task, KEYS)
    for step in range(tiles):
        slot = slots_in(page, problem, task, key)
        page, next_page, key = next_page, load_pages(problem, task, key + 2 * KEYS), key + KEYS
        is_real = fill_stage(problem.k_cache, kv_head, shared, pairs, scales, step, slot, None, MLA)
        publish_stage(shared, step, is_real, tiles - step - 1)


@gluon.jit
def _weigh(problem, partials, results, task, kv_head, shared, CONFIG: gl.constexpr, MLA: gl.constexpr):
    LOGITS: gl.constexpr = wgmma_layout(4, 1, KEYS)
    member, column = gl.arange(0, CONFIG.rows, gl.SliceLayout(1, LOGITS)), gl.arange(0, KEYS, gl.SliceLayout(0, LOGITS))
    rows = rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, CONFIG.rows)
    bounds = task_bounds(problem, task, rows, CONFIG)
    row_max = gl.full([CONFIG.rows], LOWEST_MAX, gl.float32, member.type.layout)
    row_sum = gl.zeros_like(row_max)
    for step in range(uniform(key_tiles(task, KEYS))):
        products, _ = tile_of_logits(shared, uniform(step), 1.0, LOGITS, MLA)
        logits = logits_of(products, bounds.start + step * KEYS, column, bounds, problem, CONFIG)
        tile_max = gl.max(logits, 1)
        new_max = gl.where((tile_max - row_max) * (problem.unit * LOG2_E) > RESCALE_THRESHOLD, tile_max, row_max)
        weights, rescale = weight_of(logits, new_max[:, None], problem.unit), weight_of(row_max, new_max, problem.unit)
        pass_weights_on(shared, step, weights.to(shared.weights.dtype), rescale, MLA)
        row_max, row_sum = new_max, row_sum * rescale + gl.sum(weights, 1)
    shared.normalizer.store(end_task(problem, partials, results, task, kv_head, rows, row_max, row_sum, LATENT_DIM))
    arrive_together(shared.finished.index(0))


@gluon.jit
def _sum_values(problem, partials, results, task, kv_head, shared, CONFIG: gl.constexpr, MLA: gl.constexpr):
    acc = zero_acc(MLA)
    for step in range(uniform(key_tiles(task, KEYS))):
        acc, _ = add_values(shared, step, acc, MLA)
        arrive_together(shared.free.index(step & 1))
    mbarrier.wait(shared.finished.index(0), 0)
    member = gl.arange(0, CONFIG.rows, gl.SliceLayout(1, acc.type.layout))
    rows = rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, CONFIG.rows)
    column = gl.arange(0, LATENT_DIM, gl.SliceLayout(0, acc.type.layout))
    acc = times_each_head(acc, shared.normalizer, MLA)
    store_acc(problem, partials, results, task, kv_head, rows, acc, column, LATENT_DIM)


@gluon.jit
def hopper_paged_mla_kernel(
    problem, tasks_ptr, partials, results, CONFIG: gl.constexpr, MLA: gl.constexpr, OVERLAP: gl.constexpr
):
    wait_for_earlier_kernels(OVERLAP)
    index, kv_head = gl.program_id(0) // problem.kv_heads, (gl.program_id(0) % problem.kv_heads).to(gl.int64)
    task = load_task(tasks_ptr, index)
    if index < gl.load(tasks_ptr):
        shared = allocate(problem.q.ptr.dtype.element_ty, CONFIG.rows, NORMALIZES=True)
        gl.warp_specialize(
            [
                (_load, (problem, task, kv_head, shared, CONFIG, MLA)),
                (_weigh, (problem, partials, results, task, kv_head, shared, CONFIG, MLA)),
                (_sum_values, (problem, partials, results, task, kv_head, shared, CONFIG, MLA)),
            ],
            MLA.warps,
            MLA.registers,
        )
