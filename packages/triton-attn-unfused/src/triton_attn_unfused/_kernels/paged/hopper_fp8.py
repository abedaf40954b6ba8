"""The kernel for a tile of 16 rows and an fp8 cache on Hopper, where turning codes into numbers is most of the work.

Codes stay in shared memory as they came, two to a 16-bit word, so that `ldmatrix` can read them as keys and transposed
as values. In registers each word then gives two float16s, which go to separate products for even and odd dims. float16
holds every code exactly, and q once each of its rows is scaled by a power of two. Scales apply to logits and weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..._runtime.device_functions import LOG2_E, wait_for_earlier_kernels
from ..._runtime.device_gluon import async_load, barrier, copy_vectors
from ..._runtime.device_pages import slot_offsets
from ..._runtime.device_row_formats import rope_start, scales_start
from ..hopper.layouts import rows_layout
from ..logits import LOWEST_MAX, logits_of, softmax_step
from .tasks import (
    end_task,
    load_pages,
    load_task,
    logit_rows,
    query_pointers,
    query_range,
    rows_at,
    scale_of,
    slots_in,
    store_sums,
)

ROWS = gl.constexpr(16)


@gluon.constexpr_function
def _products(warps):
    return gl.NVMMADistributedLayout([2, 0], [1, warps], [16, 8])


@gluon.constexpr_function
def _operand(index, warps):
    return gl.DotOperandLayout(index, _products(warps), 2)


@gluon.constexpr_function
def _unpacking(e5m2):
    convert = f"cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2"
    return f"{{ .reg .b32 w; .reg .b16 a, b; prmt.b32 w, $2, 0, 0x3120; mov.b32 {{a, b}}, w; {convert} $0, a; {convert} $1, b; }}"


@gluon.jit
def _even_and_odd(words, E5M2: gl.constexpr):
    return gl.inline_asm_elementwise(_unpacking(E5M2), "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, _products(gl.num_warps()))


@gluon.jit
def _swizzled(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], gl.SwizzledSharedLayout(8, max(64 // WIDTH, 1), min(WIDTH // 8, 8), [1, 0]))


@gluon.jit
def _allocate_chunks(WIDTHS: gl.constexpr, CONFIG: gl.constexpr):
    chunks = ()
    for i in gl.static_range(len(WIDTHS)):
        chunks += (_swizzled(gl.int16, CONFIG.stages, CONFIG.keys, WIDTHS[i] // 2),)
    return chunks


@gluon.jit
def _load_columns(problem, rows, first, COUNT: gl.constexpr):
    column = first + gl.arange(0, COUNT, gl.SliceLayout(0, rows.head.type.layout.parent))
    return gl.load(query_pointers(problem.q, rows)[:, None] + column[None, :], mask=rows.exists[:, None], other=0)


@gluon.jit
def _stage_queries(problem, task, kv_head, CONFIG: gl.constexpr):
    """Each chunk's even and odd dims in shared memory, then any rope. And the factor that each row was divided by."""
    LAYOUT: gl.constexpr = rows_layout(8, 8, gl.num_warps())
    rows = rows_at(task, kv_head, problem.kv_heads, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), CONFIG.group, ROWS)
    chunks, largest = (), gl.full([ROWS], 2.0**-126, gl.float32, gl.SliceLayout(1, LAYOUT))
    for i in gl.static_range(len(CONFIG.widths)):
        chunks += (_load_columns(problem, rows, i * CONFIG.widths[0], CONFIG.widths[i]).to(gl.float32),)
        largest = gl.maximum(largest, gl.max(gl.abs(chunks[i]), 1))
    factor, staged = (largest.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True), ()
    for i in gl.static_range(len(CONFIG.widths)):
        scaled = (chunks[i] * (1 / factor)[:, None]).to(gl.float16)
        even, odd = gl.split(scaled.reshape([ROWS, scaled.shape[1] // 2, 2]))
        staged += (_swizzled(gl.float16, 2, ROWS, even.shape[1]),)
        staged[i].index(0).store(even)
        staged[i].index(1).store(odd)
    if CONFIG.rope:
        staged += (_swizzled(gl.bfloat16, 1, ROWS, CONFIG.rope),)
        staged[len(CONFIG.widths)].index(0).store(_load_columns(problem, rows, CONFIG.v_dim, CONFIG.rope))
    return staged, gl.convert_layout(factor, gl.SliceLayout(1, _products(gl.num_warps())))


@gluon.jit
def _row_pointers(cache, kv_head, slots, THREADS: gl.constexpr):
    slot = slots.load(gl.SliceLayout(1, rows_layout(8, THREADS, gl.num_warps())))
    return cache.ptr + kv_head * cache.head_stride + slot_offsets(slot, cache.pages), slot


@gluon.jit
def _as_words(byte_ptr):
    return gl.multiple_of(byte_ptr.to(gl.pointer_type(gl.int16)), 16)


@gluon.jit
def _copy_chunks(chunks, stage, cache, kv_head, slots):
    for i in gl.static_range(len(chunks)):
        row_ptr, slot = _row_pointers(cache, kv_head, slots, chunks[i].shape[2] // 8)
        copy_vectors(chunks[i].index(stage), _as_words(row_ptr) + i * chunks[0].shape[2], slot >= 0)


@gluon.jit
def _start_tile(problem, kv_head, slots, stage, keys, values, ropes, scales, CONFIG: gl.constexpr):
    _copy_chunks(keys, stage, problem.k_cache, kv_head, slots)
    if not CONFIG.v_in_k:
        _copy_chunks(values, stage, problem.v_cache, kv_head, slots)
    if CONFIG.rope:
        row_ptr, slot = _row_pointers(problem.k_cache, kv_head, slots, 8)
        copy_vectors(ropes.index(stage), gl.multiple_of(rope_start(row_ptr, problem.k_cache.ROW), 16), slot >= 0)
    if CONFIG.scaled_chunks:
        slot = slots.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        row_ptr = problem.k_cache.ptr + slot_offsets(slot, problem.k_cache.pages)
        scales_ptr = scales_start(row_ptr, slot, problem.k_cache.pages, problem.k_cache.ROW).to(gl.pointer_type(gl.float32))
        for i in gl.static_range(4):
            async_load(scales[i].index(stage), scales_ptr + i, slot >= 0)
    async_copy.commit_group()


@gluon.jit
def _tile_of_products(q, keys, ropes, stage, chunk_scales, q_factor, CONFIG: gl.constexpr):
    LEFT: gl.constexpr = _operand(0, gl.num_warps())
    RIGHT: gl.constexpr = _operand(1, gl.num_warps())
    zeros = gl.zeros([ROWS, CONFIG.keys], gl.float32, _products(gl.num_warps()))
    products = zeros
    for i in gl.static_range(len(keys)):
        even, odd = _even_and_odd(keys[i].index(stage).permute((1, 0)).load(RIGHT), CONFIG.e5m2)
        part = mma_v2(q[i].index(1).load(LEFT), odd, mma_v2(q[i].index(0).load(LEFT), even, zeros))
        if CONFIG.scaled_chunks:
            part *= chunk_scales[i][None, :]
        products = products + part if i else part
    products *= q_factor[:, None]
    if CONFIG.rope:
        products = mma_v2(q[len(keys)].index(0).load(LEFT), ropes.index(stage).permute((1, 0)).load(RIGHT), products)
    return products


@gluon.jit
def _attend(problem, partials, results, task, kv_head, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    STAGES: gl.constexpr = CONFIG.stages
    PRODUCTS: gl.constexpr = _products(gl.num_warps())
    BY_KEY: gl.constexpr = gl.SliceLayout(0, PRODUCTS)
    keys = _allocate_chunks(CONFIG.widths, CONFIG)
    values = keys if CONFIG.v_in_k else _allocate_chunks(CONFIG.v_widths, CONFIG)
    ropes = _swizzled(gl.bfloat16, STAGES, KEYS, 64)
    scales = ()
    for _ in gl.static_range(4 if CONFIG.scaled_chunks else 0):
        scales += (gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    # One thread finds each key's slot, a tile before the others need it.
    slots = gl.allocate_shared_memory(gl.int32, [STAGES + 1, KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    start = task.start // KEYS * KEYS
    key, pages = start + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), ()
    for i in gl.static_range(STAGES + 1):
        pages += (load_pages(problem, task, key + i * KEYS),)
    for i in gl.static_range(STAGES):
        slots.index(i).store(slots_in(pages[i], problem, task, key + i * KEYS))
    barrier()
    for i in gl.static_range(STAGES - 1):
        _start_tile(problem, kv_head, slots.index(i), i, keys, values, ropes, scales, CONFIG)

    q, q_factor = _stage_queries(problem, task, kv_head, CONFIG)
    q_factor *= scale_of(problem.k_cache, kv_head)
    rows = rows_at(task, kv_head, problem.kv_heads, gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCTS)), CONFIG.group, ROWS)
    lowest, highest = query_range(task.q_len, task.tile, CONFIG.group, ROWS)
    bounds = logit_rows(problem, task, rows, lowest, highest, KEYS)
    row_max = gl.full([ROWS], LOWEST_MAX, gl.float32, gl.SliceLayout(1, PRODUCTS))
    row_sums, sums, page = gl.zeros([ROWS, KEYS], gl.float32, PRODUCTS), (), pages[STAGES]
    for i in gl.static_range(2 * len(CONFIG.v_widths)):
        sums += (_zeros(values[i // 2].shape[2]),)

    for tile in range(gl.cdiv(task.end - start, KEYS)):
        stage, ahead, later_key = tile % STAGES, tile + STAGES - 1, key + (tile + STAGES) * KEYS
        async_copy.wait_group(STAGES - 2)
        barrier()
        _start_tile(problem, kv_head, slots.index(ahead % (STAGES + 1)), ahead % STAGES, keys, values, ropes, scales, CONFIG)
        is_real = slots.index(tile % (STAGES + 1)).load(BY_KEY) >= 0
        slots.index((ahead + 1) % (STAGES + 1)).store(slots_in(page, problem, task, later_key))
        page = load_pages(problem, task, later_key + KEYS)

        chunk_scales = ()
        for i in gl.static_range(4 if CONFIG.scaled_chunks else 0):
            chunk_scales += (scales[i].index(stage).load(BY_KEY),)
        products = _tile_of_products(q, keys, ropes, stage, chunk_scales, q_factor, CONFIG)
        logits = logits_of(products, start + tile * KEYS, gl.arange(0, KEYS, BY_KEY), bounds, problem, CONFIG)
        if CONFIG.scaled_chunks:
            # A weight times a scale may not fit float16. So each key's largest scale joins its logit, and is taken out again.
            largest = gl.full([KEYS], 2.0**-60, gl.float32, BY_KEY)
            for i in gl.static_range(4):
                largest = gl.maximum(largest, gl.abs(chunk_scales[i]))
            logits += (gl.log2(largest) * (1 / (problem.unit * LOG2_E)))[None, :]
            share = 1 / largest
        logits = gl.where(is_real[None, :], logits, float("-inf"))
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        row_sums = row_sums * rescale[:, None] + (weights * share[None, :] if CONFIG.scaled_chunks else weights)
        earlier, sums, passed = sums, (), ()
        for i in gl.static_range(4 if CONFIG.scaled_chunks else 1):
            scaled = (weights * (chunk_scales[i] * share)[None, :] if CONFIG.scaled_chunks else weights).to(gl.float16)
            if gl.num_warps() == 1:
                passed += (gl.convert_layout(scaled, _operand(0, 1)),)
            else:
                passed += (_swizzled(gl.float16, 1, ROWS, KEYS).index(0),)
                passed[i].store(scaled)
        for i in gl.static_range(len(CONFIG.v_widths)):
            if i < len(passed):
                operand = passed[i] if gl.num_warps() == 1 else passed[i].load(_operand(0, gl.num_warps()))
            halves = _even_and_odd(values[i].index(stage).load(_operand(1, gl.num_warps())), CONFIG.e5m2)
            for half in gl.static_range(2):
                sums += (mma_v2(operand, halves[half], earlier[2 * i + half] * rescale[:, None]),)

    async_copy.wait_group(0)
    factor = end_task(problem, partials, results, task, kv_head, rows, row_max, gl.sum(row_sums, 1), CONFIG.v_dim)
    for i in gl.static_range(len(sums)):
        column = i // 2 * CONFIG.v_widths[0] + i % 2 + 2 * gl.arange(0, sums[i].shape[1], BY_KEY)
        store_sums(problem, partials, results, task, kv_head, rows, sums[i] * factor[:, None], column, CONFIG.v_dim)


@gluon.jit
def hopper_paged_fp8_kernel(problem, tasks_ptr, partials, results, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    index, kv_head = gl.program_id(0) // problem.kv_heads, (gl.program_id(0) % problem.kv_heads).to(gl.int64)
    task = load_task(tasks_ptr, index)
    if index < gl.load(tasks_ptr):
        _attend(problem, partials, results, task, kv_head, CONFIG)
