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

from ..._runtime.device_functions import LOG2_E, wait_for_earlier_kernels
from ..._runtime.device_gluon import async_load, barrier, copy_vectors, uniform
from ..._runtime.device_pages import slot_offsets
from ..._runtime.device_row_formats import rope_start, scales_start
from ..hopper.layouts import rows_layout, wgmma_layout
from ..hopper.rings import allocate_tiles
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

ROWS, CHUNK = gl.constexpr(16), gl.constexpr(128)
_PRODUCTS = gl.constexpr(wgmma_layout(4, 1, 16))
_FP8_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 32]))
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _unpacking(e5m2):
    convert = f"cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2"
    apart = ".reg .b32 w; .reg .b16 even, odd; prmt.b32 w, $2, 0, 0x3120; mov.b32 {even, odd}, w;"
    return f"{{ {apart} {convert} $0, even; {convert} $1, odd; }}"


@gluon.jit
def _allocate_codes(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], gl.NVMMASharedLayout(WIDTH, 8))


@gluon.jit
def _allocate_chunks(WIDTHS: gl.constexpr, CONFIG: gl.constexpr):
    chunks = ()
    for i in gl.static_range(len(WIDTHS)):
        chunks += (_allocate_codes(gl.float8e5 if CONFIG.e5m2 else gl.float8e4nv, CONFIG.stages, CONFIG.keys, WIDTHS[i]),)
    return chunks


@gluon.jit
def _allocate_by_key(dtype: gl.constexpr, COUNT: gl.constexpr, CONFIG: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, CONFIG.keys], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _rows_like(tile, problem, task, kv_head, CONFIG: gl.constexpr):
    member = gl.arange(0, ROWS, gl.SliceLayout(1, tile.type.layout))
    return rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, ROWS)


@gluon.jit
def _load_columns(problem, rows, first, COUNT: gl.constexpr):
    column = first + gl.arange(0, COUNT, gl.SliceLayout(0, rows.head.type.layout.parent))
    return gl.load(query_pointers(problem.q, rows)[:, None] + column[None, :], mask=rows.exists[:, None], other=0)


@gluon.jit
def _stage_queries(problem, task, kv_head, CONFIG: gl.constexpr):
    """Each chunk's terms in shared memory, then any rope. And the power of two that each row was divided by."""
    rows = _rows_like(gl.zeros([ROWS, 64], gl.int32, rows_layout(8, 8, 4)), problem, task, kv_head, CONFIG)
    chunks, largest = (), gl.full([ROWS], 2.0**-100, gl.float32, rows.head.type.layout)
    for i in gl.static_range(len(CONFIG.widths)):
        chunks += (_load_columns(problem, rows, i * CHUNK, CONFIG.widths[i]).to(gl.float32),)
        largest = gl.maximum(largest, gl.max(gl.abs(chunks[i]), 1))
    factor, staged = (largest.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) * (1 / 128), ()
    for i in gl.static_range(len(CONFIG.widths)):
        rest = chunks[i] * (1 / factor)[:, None]
        staged += (_allocate_codes(gl.float8e4nv, CONFIG.terms, ROWS, CONFIG.widths[i]),)
        for j in gl.static_range(CONFIG.terms):
            term = rest.to(gl.float8e4nv)
            staged[i].index(j).store(term)
            rest -= term.to(gl.float32)
    if CONFIG.rope:
        staged += (allocate_tiles(gl.bfloat16, 1, ROWS, CONFIG.rope),)
        staged[len(CONFIG.widths)].index(0).store(_load_columns(problem, rows, CONFIG.v_dim, CONFIG.rope))
    return staged, factor


@gluon.jit
def _row_pointers(cache, kv_head, slots, LAYOUT: gl.constexpr):
    slot = slots.load(LAYOUT)
    return cache.ptr + kv_head * cache.head_stride + slot_offsets(slot, cache.pages), slot


@gluon.jit
def _copy_chunks(chunks, stage, cache, kv_head, slots):
    for i in gl.static_range(len(chunks)):
        row_ptr, slot = _row_pointers(cache, kv_head, slots, gl.SliceLayout(1, rows_layout(16, chunks[i].shape[2] // 16, 4)))
        codes_ptr = gl.multiple_of(row_ptr.to(gl.pointer_type(chunks[i].dtype)), 16)
        copy_vectors(chunks[i].index(stage), codes_ptr + i * CHUNK, slot >= 0)


@gluon.jit
def _start_tile(problem, kv_head, slots, stage, keys, values, ropes, scales, CONFIG: gl.constexpr):
    _copy_chunks(keys, stage, problem.k_cache, kv_head, slots)
    if not CONFIG.v_in_k:
        _copy_chunks(values, stage, problem.v_cache, kv_head, slots)
    if CONFIG.rope:
        row_ptr, slot = _row_pointers(problem.k_cache, kv_head, slots, gl.SliceLayout(1, rows_layout(8, 8, 4)))
        copy_vectors(ropes.index(stage), gl.multiple_of(rope_start(row_ptr, problem.k_cache.ROW), 16), slot >= 0)
    if CONFIG.scaled_chunks:
        row_ptr, slot = _row_pointers(problem.k_cache, kv_head, slots, _BY_THREAD)
        scales_ptr = scales_start(row_ptr, slot, problem.k_cache.pages, problem.k_cache.ROW)
        for i in gl.static_range(len(scales)):
            async_load(scales[i].index(stage), scales_ptr.to(gl.pointer_type(gl.float32)) + i, slot >= 0)
    async_copy.commit_group()


@gluon.jit
def _start_products(q, keys, ropes, stage, zero, CONFIG: gl.constexpr):
    """One for each chunk, since fp8 products are summed with few bits, and one for any rope."""
    zeros, pending = gl.zeros([CONFIG.keys, ROWS], gl.float32, _PRODUCTS), ()
    for i in gl.static_range(len(keys)):
        part = gl.zeros([CONFIG.keys, ROWS], gl.float32, _FP8_PRODUCTS)
        for j in gl.static_range(CONFIG.terms):  # the least first
            term = q[i].index(zero + CONFIG.terms - 1 - j).permute((1, 0))
            part = warpgroup_mma(keys[i].index(stage), term, part, use_acc=j > 0, is_async=True)
        pending += (part,)
    if CONFIG.rope:
        q_rope = q[len(keys)].index(zero).permute((1, 0))
        pending += (warpgroup_mma(ropes.index(stage), q_rope, zeros, use_acc=False, is_async=True),)
    return pending


@gluon.jit
def _decode_values(codes, CONFIG: gl.constexpr):
    """A chunk's even dims and its odd ones, as left operands."""
    words = codes._reinterpret(gl.int16, [CONFIG.keys, CHUNK // 2], gl.NVMMASharedLayout(128, 16))
    words = words.permute((1, 0)).load(gl.DotOperandLayout(0, _PRODUCTS, 2))
    return gl.inline_asm_elementwise(_unpacking(CONFIG.e5m2), "=r,=r,r", [words], (gl.float16, gl.float16), False, 2)


@gluon.jit
def _wait_for(pending):
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(pending) == 1 else done


@gluon.jit
def _attend(problem, partials, results, task, kv_head, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    STAGES: gl.constexpr = CONFIG.stages
    keys = _allocate_chunks(CONFIG.widths, CONFIG)
    values = keys if CONFIG.v_in_k else _allocate_chunks(CONFIG.v_widths, CONFIG)
    ropes, scales = allocate_tiles(gl.bfloat16, STAGES, KEYS, 64), ()
    for _ in gl.static_range(len(keys) if CONFIG.scaled_chunks else 0):
        scales += (_allocate_by_key(gl.float32, STAGES, CONFIG),)
    # One thread finds each key's slot, a tile before the others need it.
    slots, start = _allocate_by_key(gl.int32, STAGES + 1, CONFIG), task.start // KEYS * KEYS
    key, pages = start + gl.arange(0, KEYS, _BY_THREAD), ()
    for i in gl.static_range(STAGES + 1):
        pages += (load_pages(problem, task, key + i * KEYS),)
    for i in gl.static_range(STAGES):
        slots.index(i).store(slots_in(pages[i], problem, task, key + i * KEYS))
    barrier()
    for i in gl.static_range(STAGES - 1):
        _start_tile(problem, kv_head, slots.index(i), i, keys, values, ropes, scales, CONFIG)

    row_sums = gl.zeros([KEYS, ROWS], gl.float32, _PRODUCTS).permute(1, 0)
    BY_KEY: gl.constexpr = gl.SliceLayout(0, row_sums.type.layout)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, row_sums.type.layout)
    q, q_factor = _stage_queries(problem, task, kv_head, CONFIG)
    q_factor = gl.convert_layout(q_factor, BY_ROW) * scale_of(problem.k_cache, kv_head)
    rows = _rows_like(row_sums, problem, task, kv_head, CONFIG)
    lowest, highest = query_range(task.q_len, task.tile, CONFIG.group, ROWS)
    bounds = logit_rows(problem, task, rows, lowest, highest, KEYS)
    row_max, sums, page = gl.full([ROWS], LOWEST_MAX, gl.float32, BY_ROW), (), pages[STAGES]
    for _ in gl.static_range(2 * len(CONFIG.v_widths)):
        sums += (gl.zeros([CHUNK // 2, ROWS], gl.float32, _PRODUCTS),)

    for tile in range(uniform(gl.cdiv(task.end - start, KEYS))):
        stage, ahead, later_key = uniform(tile % STAGES), tile + STAGES - 1, key + (tile + STAGES) * KEYS
        async_copy.wait_group(STAGES - 2)
        fence_async_shared()
        barrier()
        _start_tile(problem, kv_head, slots.index(ahead % (STAGES + 1)), ahead % STAGES, keys, values, ropes, scales, CONFIG)
        is_real, chunk_scales = slots.index(tile % (STAGES + 1)).load(BY_KEY) >= 0, ()
        for i in gl.static_range(len(scales)):
            chunk_scales += (scales[i].index(stage).load(BY_KEY),)
        # The compiler cannot tell that this is zero. Otherwise it keeps q's descriptors in registers.
        zero = stage >> 31
        pending = _start_products(q, keys, ropes, stage, zero, CONFIG)
        operands = ()
        for i in gl.static_range(CONFIG.early):
            operands += _decode_values(values[i].index(stage), CONFIG)
        parts = _wait_for(pending)
        slots.index((ahead + 1) % (STAGES + 1)).store(slots_in(page, problem, task, later_key))
        page = load_pages(problem, task, later_key + KEYS)

        products = gl.zeros_like(row_sums)
        for i in gl.static_range(len(keys)):
            part = gl.convert_layout(parts[i], _PRODUCTS).permute(1, 0)
            products += part * chunk_scales[i][None, :] if CONFIG.scaled_chunks else part
        products *= q_factor[:, None]
        if CONFIG.rope:
            products += parts[len(keys)].permute(1, 0)
        logits = logits_of(products, start + tile * KEYS, gl.arange(0, KEYS, BY_KEY), bounds, problem, CONFIG)
        if CONFIG.scaled_chunks:
            # A weight times a scale may not fit float16. So each key's largest scale joins its logit, and is taken out again.
            largest = gl.full([KEYS], 2.0**-60, gl.float32, BY_KEY)
            for i in gl.static_range(len(scales)):
                largest = gl.maximum(largest, gl.abs(chunk_scales[i]))
            logits += (gl.log2(largest) * (1 / (problem.unit * LOG2_E)))[None, :]
            share = 1 / largest
        logits = gl.where(is_real[None, :], logits, float("-inf"))
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        row_sums = row_sums * rescale[:, None] + (weights * share[None, :] if CONFIG.scaled_chunks else weights)
        passed, rescaled, next_sums = (), (), ()
        for i in gl.static_range(len(scales) if CONFIG.scaled_chunks else 1):
            passed += (allocate_tiles(gl.float16, 1, ROWS, KEYS).index(zero),)
            passed[i].store((weights * (chunk_scales[i] * share)[None, :] if CONFIG.scaled_chunks else weights).to(gl.float16))
        for i in gl.static_range(len(sums)):
            rescaled += (sums[i] * gl.convert_layout(rescale, gl.SliceLayout(0, _PRODUCTS))[None, :],)
        fence_async_shared()
        barrier()
        for i in gl.static_range(len(sums)):
            if i == len(operands):
                operands += _decode_values(values[i // 2].index(stage), CONFIG)
            next_sums += (warpgroup_mma(operands[i], passed[i // 2 % len(passed)].permute((1, 0)), rescaled[i], is_async=True),)
        sums = _wait_for(next_sums + operands + passed)[: len(next_sums)]

    async_copy.wait_group(0)
    factor = end_task(problem, partials, results, task, kv_head, rows, row_max, gl.sum(row_sums, 1), CONFIG.v_dim)
    for i in gl.static_range(len(CONFIG.v_widths)):
        vectors = gl.join(sums[2 * i].permute(1, 0), sums[2 * i + 1].permute(1, 0)).reshape([ROWS, CHUNK])
        vectors *= gl.convert_layout(factor, gl.SliceLayout(1, vectors.type.layout))[:, None]
        column = i * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, vectors.type.layout))
        own = _rows_like(vectors, problem, task, kv_head, CONFIG)
        store_sums(problem, partials, results, task, kv_head, own, vectors, column, CONFIG.v_dim)


@gluon.jit
def hopper_paged_fp8_kernel(problem, tasks_ptr, partials, results, CONFIG: gl.constexpr, OVERLAP: gl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    index, kv_head = gl.program_id(0) // problem.kv_heads, (gl.program_id(0) % problem.kv_heads).to(gl.int64)
    task = load_task(tasks_ptr, index)
    if uniform(index) < uniform(gl.load(tasks_ptr)):
        _attend(problem, partials, results, task, kv_head, CONFIG)
