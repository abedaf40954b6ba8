"""The kernel for a tile of 16 rows and an fp8 cache on Hopper, where decoding every code twice would take too long.

Keys are not decoded: the tensor cores multiply their codes by q, which is split into fp8 terms that add up to it.
Values are read from the same kind of buffer two codes to a word, so that `ldmatrix` can transpose them. Each word gives
two float16s, for separate products of even and odd dims. Scales apply to logits and weights.

wgmma multiplies 64 rows at a time, so both products are transposed: their rows are keys, and then dims.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...._runtime.device_functions import LOG2_E, wait_for_earlier_kernels
from ...._runtime.device_gluon import barrier, opaque_zero, reinterpret, uniform
from ...cache_rows import scale_of
from ...hopper.buffers import allocate_tiles
from ...hopper.layouts import wgmma_layout
from ...logits import logits_of
from ...online_softmax import LOWEST_MAX, softmax_step
from ..results import end_task, store_acc
from ..tasks import load_pages, load_task, slots_in, task_bounds
from .fp8_loads import CHUNK, ROWS, allocate_stages, keys_from, rows_like, stage_queries, start_tile

_PRODUCTS = gl.constexpr(wgmma_layout(4, 1, 16))
_FP8_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 32]))


@gluon.constexpr_function
def _unpacking(e5m2):
    convert = f"cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2"
    apart = ".reg .b32 w; .reg .b16 even, odd; prmt.b32 w, $2, 0, 0x3120; mov.b32 {even, odd}, w;"
    return f"{{ {apart} {convert} $0, even; {convert} $1, odd; }}"


@gluon.jit
def _decode_values(codes, CONFIG: gl.constexpr):
    """A chunk's even dims and its odd ones, as left operands."""
    words = reinterpret(codes, gl.int16, [CONFIG.keys, CHUNK // 2], gl.NVMMASharedLayout(128, 16))
    words = words.permute((1, 0)).load(gl.DotOperandLayout(0, _PRODUCTS, 2))
    return gl.inline_asm_elementwise(_unpacking(CONFIG.e5m2), "=r,=r,r", [words], (gl.float16, gl.float16), False, 2)


@gluon.jit
def _wait_for(pending):
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(pending) == 1 else done


@gluon.jit
def _tile_of_products(q, q_factor, keys, ropes, stage, scales, CONFIG: gl.constexpr):
    """`[rows, keys]`. Each chunk has a product of its own, since fp8 products are summed with few bits."""
    zero, pending = opaque_zero(stage), ()
    for i in gl.static_range(len(keys)):
        part = gl.zeros([CONFIG.keys, ROWS], gl.float32, _FP8_PRODUCTS)
        for j in gl.static_range(CONFIG.terms):  # the least first
            term = q[i].index(zero + CONFIG.terms - 1 - j).permute((1, 0))
            part = warpgroup_mma(keys[i].index(stage), term, part, use_acc=j > 0, is_async=True)
        pending += (part,)
    products = gl.zeros([CONFIG.keys, ROWS], gl.float32, _PRODUCTS)
    if CONFIG.rope:
        q_rope = q[len(keys)].index(zero).permute((1, 0))
        pending += (warpgroup_mma(ropes.index(stage), q_rope, products, use_acc=False, is_async=True),)
    parts, products = _wait_for(pending), products.permute(1, 0)
    for i in gl.static_range(len(keys)):
        term = gl.convert_layout(parts[i], _PRODUCTS).permute(1, 0)
        if CONFIG.scaled_chunks:
            term *= scales[i][None, :]
        products = products + term if i else term
    products *= q_factor[:, None]
    return products + parts[len(keys)].permute(1, 0) if CONFIG.rope else products


@gluon.jit
def _weigh(logits, scales, row_max, row_sums, unit):
    """A step of the softmax. Return the weights of the values, for all chunks or for each, and `softmax_step`'s rest.

    A weight times a chunk's scale may not fit float16. So each key's largest scale joins its logit, and is divided out
    of the scales and of the sum of weights.
    """
    if len(scales):
        largest = gl.maximum(gl.abs(scales[0]), 2.0**-60)
        for i in gl.static_range(1, len(scales)):
            largest = gl.maximum(largest, gl.abs(scales[i]))
        logits += (gl.log2(largest) * (1 / (unit * LOG2_E)))[None, :]
    row_max, weights, rescale = softmax_step(logits, row_max, unit)
    for_values = (weights,)
    if len(scales):
        weights, for_values = weights * (1 / largest)[None, :], ()
        for i in gl.static_range(len(scales)):
            for_values += (weights * scales[i][None, :],)
    return for_values, row_max, row_sums * rescale[:, None] + weights, rescale


@gluon.jit
def _add_values(acc, rescale, weights, values, stage, CONFIG: gl.constexpr):
    """`acc` holds each chunk's even dims and then its odd ones, as `[dims, rows]`."""
    passed, rescaled, operands, pending = (), (), (), ()
    for i in gl.static_range(len(weights)):
        passed += (allocate_tiles(gl.float16, 1, ROWS, CONFIG.keys).index(opaque_zero(stage)),)
        passed[i].store(weights[i].to(gl.float16))
    for i in gl.static_range(len(acc)):
        rescaled += (acc[i] * gl.convert_layout(rescale, gl.SliceLayout(0, _PRODUCTS))[None, :],)
    fence_async_shared()
    barrier()
    for i in gl.static_range(len(acc)):
        if i % 2 == 0:
            operands += _decode_values(values[i // 2].index(stage), CONFIG)
        right = passed[i // 2 % len(passed)].permute((1, 0))
        pending += (warpgroup_mma(operands[i], right, rescaled[i], is_async=True),)
    return _wait_for(pending + operands + passed)[: len(pending)]


@gluon.jit
def _online_softmax(problem, task, kv_head, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    STAGES: gl.constexpr = CONFIG.stages
    keys, values, ropes, scales, slots = allocate_stages(CONFIG)
    start, pages = task.start // KEYS * KEYS, ()
    key = keys_from(start, CONFIG)
    for i in gl.static_range(STAGES + 1):
        pages += (load_pages(problem, task, key + i * KEYS),)
    for i in gl.static_range(STAGES):
        slots.index(i).store(slots_in(pages[i], problem, task, key + i * KEYS))
    barrier()
    for i in gl.static_range(STAGES - 1):
        start_tile(problem, kv_head, slots.index(i), i, keys, values, ropes, scales, CONFIG)

    row_sums = gl.zeros([KEYS, ROWS], gl.float32, _PRODUCTS).permute(1, 0)  # a sum across warps is left to the end
    BY_KEY: gl.constexpr = gl.SliceLayout(0, row_sums.type.layout)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, row_sums.type.layout)
    q, q_factor = stage_queries(problem, task, kv_head, CONFIG)
    q_factor = gl.convert_layout(q_factor, BY_ROW) * scale_of(problem.k_cache, kv_head)
    rows = rows_like(row_sums, problem, task, kv_head, CONFIG)
    bounds, row_max = task_bounds(problem, task, rows, CONFIG), gl.full([ROWS], LOWEST_MAX, gl.float32, BY_ROW)
    acc, page = (), pages[STAGES]
    for _ in gl.static_range(2 * len(CONFIG.v_widths)):
        acc += (gl.zeros([CHUNK // 2, ROWS], gl.float32, _PRODUCTS),)

    for tile in range(uniform(gl.cdiv(task.end - start, KEYS))):
        stage, ahead, later_key = uniform(tile % STAGES), tile + STAGES - 1, key + (tile + STAGES) * KEYS
        async_copy.wait_group(STAGES - 2)
        fence_async_shared()
        barrier()
        next_slots = slots.index(ahead % (STAGES + 1))
        start_tile(problem, kv_head, next_slots, ahead % STAGES, keys, values, ropes, scales, CONFIG)
        is_real, own_scales = slots.index(tile % (STAGES + 1)).load(BY_KEY) >= 0, ()
        for i in gl.static_range(len(scales)):
            own_scales += (scales[i].index(stage).load(BY_KEY),)
        products = _tile_of_products(q, q_factor, keys, ropes, stage, own_scales, CONFIG)
        slots.index((ahead + 1) % (STAGES + 1)).store(slots_in(page, problem, task, later_key))
        page = load_pages(problem, task, later_key + KEYS)
        logits = logits_of(products, start + tile * KEYS, gl.arange(0, KEYS, BY_KEY), bounds, problem, CONFIG)
        logits = gl.where(is_real[None, :], logits, float("-inf"))
        weights, row_max, row_sums, rescale = _weigh(logits, own_scales, row_max, row_sums, problem.unit)
        acc = _add_values(acc, rescale, weights, values, stage, CONFIG)
    async_copy.wait_group(0)
    return rows, row_max, gl.sum(row_sums, 1), acc


@gluon.jit
def hopper_paged_fp8_kernel(problem, tasks_ptr, partials, results, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    index, kv_head = gl.program_id(0) // problem.kv_heads, (gl.program_id(0) % problem.kv_heads).to(gl.int64)
    task = load_task(tasks_ptr, index)
    if uniform(index) < uniform(gl.load(tasks_ptr)):
        rows, row_max, row_sum, acc = _online_softmax(problem, task, kv_head, CONFIG)
        factor = end_task(problem, partials, results, task, kv_head, rows, row_max, row_sum, CONFIG.v_dim)
        for i in gl.static_range(len(CONFIG.v_widths)):
            vectors = gl.join(acc[2 * i].permute(1, 0), acc[2 * i + 1].permute(1, 0)).reshape([ROWS, CHUNK])
            vectors *= gl.convert_layout(factor, gl.SliceLayout(1, vectors.type.layout))[:, None]
            column = i * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, vectors.type.layout))
            own_rows = rows_like(vectors, problem, task, kv_head, CONFIG)
            store_acc(problem, partials, results, task, kv_head, own_rows, vectors, column, CONFIG.v_dim)
