"""What fp8.py keeps in shared memory: q as fp8 terms, and stages of keys as the cache holds them.

Codes lie in chunks of up to 128, each in a buffer of its own. A stage is loaded while earlier ones are in use.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime import row_formats
from ...._runtime.device_gluon import BY_THREAD, async_load, copy_vectors
from ...._runtime.device_pages import slot_offsets
from ...._runtime.device_row_formats import rope_start, scales_start
from ...hopper.buffers import allocate_numbers, allocate_tiles
from ...hopper.layouts import rows_layout
from ...vectors import query_pointers
from ..tasks import rows_at
from ..tiles import FEW_ROWS, FP8_CHUNK

ROWS, CHUNK, ROPE_DIM = map(gl.constexpr, (FEW_ROWS, FP8_CHUNK, row_formats.ROPE_DIM))


@gluon.jit
def _allocate_codes(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], gl.NVMMASharedLayout(WIDTH, 8))


@gluon.jit
def _allocate_chunks(WIDTHS: gl.constexpr, CONFIG: gl.constexpr):
    CODE: gl.constexpr = gl.float8e5 if CONFIG.e5m2 else gl.float8e4nv
    chunks = ()
    for i in gl.static_range(len(WIDTHS)):
        chunks += (_allocate_codes(CODE, CONFIG.stages, CONFIG.keys, WIDTHS[i]),)
    return chunks


@gluon.jit
def allocate_stages(CONFIG: gl.constexpr):
    """The chunks of keys and of values, the ropes, each chunk's scales, and the slots. Unused ones take no room."""
    keys, scales = _allocate_chunks(CONFIG.widths, CONFIG), ()
    values = keys if CONFIG.v_in_k else _allocate_chunks(CONFIG.v_widths, CONFIG)
    for _ in gl.static_range(len(keys) if CONFIG.scaled_chunks else 0):
        scales += (allocate_numbers(gl.float32, CONFIG.stages, CONFIG.keys),)
    ropes = allocate_tiles(gl.bfloat16, CONFIG.stages, CONFIG.keys, ROPE_DIM)
    return keys, values, ropes, scales, allocate_numbers(gl.int32, CONFIG.stages + 1, CONFIG.keys)


@gluon.jit
def rows_like(tile, problem, task, kv_head, CONFIG: gl.constexpr):
    member = gl.arange(0, ROWS, gl.SliceLayout(1, tile.type.layout))
    return rows_at(task, kv_head, problem.kv_heads, member, CONFIG.group, ROWS)


@gluon.jit
def _load_columns(problem, rows, first, COUNT: gl.constexpr):
    column = first + gl.arange(0, COUNT, gl.SliceLayout(0, rows.head.type.layout.parent))
    return gl.load(query_pointers(problem.q, rows)[:, None] + column[None, :], mask=rows.exists[:, None], other=0)


@gluon.jit
def stage_queries(problem, task, kv_head, CONFIG: gl.constexpr):
    """Each chunk's terms in shared memory, then any rope. And the power of two that each row was divided by."""
    rows = rows_like(gl.zeros([ROWS, 64], gl.int32, rows_layout(8, 8, 4)), problem, task, kv_head, CONFIG)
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
    """An fp8 cache is always paged."""
    slot = slots.load(LAYOUT)
    return cache.ptr + kv_head * cache.head_stride + slot_offsets(slot, cache.pages), slot


@gluon.jit
def _copy_chunks(chunks, stage, cache, kv_head, slots):
    for i in gl.static_range(len(chunks)):
        row_ptr, slot = _row_pointers(
            cache, kv_head, slots, gl.SliceLayout(1, rows_layout(16, chunks[i].shape[2] // 16, 4))
        )
        codes_ptr = gl.multiple_of(row_ptr.to(gl.pointer_type(chunks[i].dtype)), 16)
        copy_vectors(chunks[i].index(stage), codes_ptr + i * CHUNK, slot >= 0)


@gluon.jit
def start_tile(problem, kv_head, slots, stage, keys, values, ropes, scales, CONFIG: gl.constexpr):
    _copy_chunks(keys, stage, problem.k_cache, kv_head, slots)
    if not CONFIG.v_in_k:
        _copy_chunks(values, stage, problem.v_cache, kv_head, slots)
    if CONFIG.rope:
        row_ptr, slot = _row_pointers(problem.k_cache, kv_head, slots, gl.SliceLayout(1, rows_layout(8, 8, 4)))
        copy_vectors(ropes.index(stage), gl.multiple_of(rope_start(row_ptr, problem.k_cache.ROW), 16), slot >= 0)
    if CONFIG.scaled_chunks:
        row_ptr, slot = _row_pointers(problem.k_cache, kv_head, slots, BY_THREAD)
        scales_ptr = scales_start(row_ptr, slot, problem.k_cache.pages, problem.k_cache.ROW)
        for i in gl.static_range(len(scales)):
            async_load(scales[i].index(stage), scales_ptr.to(gl.pointer_type(gl.float32)) + i, slot >= 0)
    async_copy.commit_group()


@gluon.jit
def keys_from(first, CONFIG: gl.constexpr):
    """A tile's positions. One thread finds each one's slot, a tile before the others need it."""
    return first + gl.arange(0, CONFIG.keys, BY_THREAD)
