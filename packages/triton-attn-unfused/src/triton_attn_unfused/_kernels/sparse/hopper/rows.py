"""The warp groups that fill shared memory with q and with rows of the cache. They alone know slots and row formats.

For each tile, one of them waits until a stage is free, puts 64 rows there in q's dtype, with zeros for padding, and
marks which of them are real.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...._runtime import mla_row
from ...._runtime.device_gluon import async_load, barrier
from ..rows import names_a_row
from .pipeline import KEYS, LATENT_DIM, find_task, wait_until_served

_COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # eight threads copy a 128-byte line
# Four threads share an fp8 row, so that their stores meet in no bank of shared memory. Its words have 4 bytes.
_FP8_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_FP8_ROPES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_BY_THREAD, _SCAN = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0])), gl.constexpr(2048)

_GROUPS, _GROUP_DIM = gl.constexpr(mla_row.GROUPS), gl.constexpr(mla_row.GROUP_DIM)
_SCALES_START, _ROPE_START = gl.constexpr(mla_row.SCALES_START), gl.constexpr(mla_row.ROPE_START)
_DECODE_WORD = gl.constexpr("""{
    .reg .b16 pair<2>, half<4>; .reg .b32 halves<2>; .reg .f32 x<4>;
    mov.b32 {pair0, pair1}, $4;
    cvt.rn.f16x2.e4m3x2 halves0, pair0; mov.b32 {half0, half1}, halves0;
    cvt.rn.f16x2.e4m3x2 halves1, pair1; mov.b32 {half2, half3}, halves1;
    cvt.f32.f16 x0, half0; cvt.f32.f16 x1, half1; cvt.f32.f16 x2, half2; cvt.f32.f16 x3, half3;
    mul.f32 x0, x0, $5; mul.f32 x1, x1, $5; mul.f32 x2, x2, $5; mul.f32 x3, x3, $5;
    cvt.rn.bf16x2.f32 halves0, x1, x0; mov.b32 {$0, $1}, halves0;
    cvt.rn.bf16x2.f32 halves1, x3, x2; mov.b32 {$2, $3}, halves1;
}""")


@gluon.jit
def _copy_vectors(buffer, start_ptr, exists):
    """Start copying contiguous vectors to shared memory, with zeros where there is none."""
    column = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, start_ptr.type.layout.parent))
    async_load(buffer, start_ptr[:, None] + column[None, :], exists[:, None])


@gluon.jit
def _copy_rows(latents, ropes, row_ptr, exists, HAS_ROPE: gl.constexpr):
    _copy_vectors(latents, row_ptr, exists)
    if HAS_ROPE:
        _copy_vectors(ropes, row_ptr + LATENT_DIM, exists)


@gluon.jit
def _load_fp8_rows(row_ptr, real):
    """Each group's words of fp8 and its scale, on their way to registers."""
    word = gl.arange(0, _GROUP_DIM // 4, gl.SliceLayout(0, _FP8_WORDS))
    words_ptr = row_ptr.to(gl.pointer_type(gl.int32))[:, None] + word[None, :]
    scales_ptr, loaded = (row_ptr + _SCALES_START).to(gl.pointer_type(gl.float32)), ()
    for group in gl.static_range(_GROUPS):
        loaded += (gl.load(words_ptr + group * word.shape[0], mask=real[:, None], other=0),)
        loaded += (gl.load(scales_ptr + group, mask=real, other=0),)
    return loaded


@gluon.jit
def _decode_fp8_rows(latents, ropes, row_ptr, real, loaded):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _FP8_ROPES)
    rope_ptr = (gl.convert_layout(row_ptr, BY_ROW) + _ROPE_START).to(gl.pointer_type(gl.bfloat16))
    _copy_vectors(ropes, rope_ptr, gl.convert_layout(real, BY_ROW))
    for group in gl.static_range(_GROUPS):
        # The values stay four to a register until here, which Triton's own casts would not allow.
        first, second, third, fourth = gl.inline_asm_elementwise(
            _DECODE_WORD, "=h,=h,=h,=h,r,f", [loaded[2 * group], loaded[2 * group + 1][:, None]],
            (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), is_pure=False, pack=1,
        )  # fmt: skip
        decoded = gl.reshape(gl.join(gl.join(first, third), gl.join(second, fourth)), [KEYS, _GROUP_DIM])
        latents.slice(group * _GROUP_DIM, _GROUP_DIM, dim=1).store(decoded)


@gluon.jit
def _load_slots(slots_ptr, stride, first, count, column):
    first_ptr = slots_ptr + gl.cast(first, gl.int64) * stride
    return gl.load(first_ptr + column.to(gl.int64) * stride, mask=column < count - first, other=-1)


@gluon.jit
def _end_of_real_slots(slots_ptr, stride, count, num_slots):
    """From where the slots are only padding, as they are for a context shorter than k."""
    end, column = 0, gl.arange(0, _SCAN, _BY_THREAD)
    for first in range(0, count, _SCAN):
        real = names_a_row(_load_slots(slots_ptr, stride, first, count, column), num_slots)
        end = gl.max(gl.where(real, first + column + 1, end), 0)
    return end


@gluon.jit
def _copy_q(q, task, shared, step, CONFIG: gl.constexpr):
    """For the task that starts at `step`, whose `loaded` barrier waits for these copies too."""
    member = gl.arange(0, CONFIG.heads, gl.SliceLayout(1, _COPIED))
    q_ptr = q.ptr + task.query * q.query_stride + (task.first_head + member) * q.head_stride
    wait_until_served(shared, step - 2)  # so that `weighed` is at most one step behind, as its one bit of phase needs
    mbarrier.wait(shared.weighed.index(0), (step - 1) & 1)
    _copy_rows(shared.q_latent.index(0), shared.q_rope.index(0), q_ptr, member < task.heads, CONFIG.has_rope)


@gluon.jit
def load_rows(problem, tasks, shared, LOADER: gl.constexpr, SKIPS_PADDING: gl.constexpr, CONFIG: gl.constexpr):
    """With two loaders, each fills one of the stages."""
    slots, cache, step = problem.slots, problem.k_cache, 0
    key = gl.arange(0, KEYS, gl.SliceLayout(1, _FP8_WORDS if CONFIG.fp8 else _COPIED))
    for index in range(gl.program_id(0), tasks, gl.num_programs(0)):
        task = find_task(problem, index, CONFIG)
        start = task.split * problem.split_keys
        slots_ptr = slots.ptr + task.query * slots.row_stride + start.to(gl.int64) * slots.column_stride
        count, own_tile = gl.minimum(problem.split_keys, slots.k - start), (step + LOADER) % CONFIG.loaders
        slot = _load_slots(slots_ptr, slots.column_stride, own_tile * KEYS, count, key)
        if SKIPS_PADDING and count > 4 * KEYS:  # fewer tiles are over too soon for a look ahead to pay
            count = _end_of_real_slots(slots_ptr, slots.column_stride, count, slots.num_slots)
        tiles = gl.maximum(gl.cdiv(count, KEYS), 1)
        if own_tile == 0:
            _copy_q(problem.q, task, shared, step, CONFIG)

        for tile in range(own_tile, tiles, CONFIG.loaders):
            row_ptr = cache.ptr + task.kv_head * cache.head_stride + slot.to(gl.int64) * cache.SLOT_STRIDE
            real, stage = names_a_row(slot, slots.num_slots), (step + tile) & 1
            if CONFIG.fp8:
                loaded = _load_fp8_rows(row_ptr, real)
            slot = _load_slots(slots_ptr, slots.column_stride, (tile + CONFIG.loaders) * KEYS, count, key)
            wait_until_served(shared, step + tile - 2)
            if CONFIG.fp8:
                _decode_fp8_rows(shared.latents.index(stage), shared.ropes.index(stage), row_ptr, real, loaded)
            else:
                _copy_rows(shared.latents.index(stage), shared.ropes.index(stage), row_ptr, real, CONFIG.has_rope)
            async_copy.mbarrier_arrive(shared.loaded.index(stage), increment_count=False)
            shared.real.index(stage).store(real.to(gl.int32))
            shared.tiles_left.index(stage).store(gl.full([1], tiles - tile - 1, gl.int32, _BY_THREAD))
            barrier()
            mbarrier.arrive(shared.loaded.index(stage))
        step += tiles
