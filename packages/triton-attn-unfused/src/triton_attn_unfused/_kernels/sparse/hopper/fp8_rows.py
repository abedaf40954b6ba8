"""The 656-byte fp8 row, in three steps: copy its bytes to shared memory, read them, and store them decoded.

Loads straight to registers would be simpler, but they wait in L1, and shared memory leaves too little of that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime import mla_row
from ...._runtime.device_gluon import barrier, copy_vectors
from .pipeline import KEYS, LATENT_DIM, rows_layout

_GROUPS, _GROUP_DIM = gl.constexpr(mla_row.GROUPS), gl.constexpr(mla_row.GROUP_DIM)
_SCALES_START, _ROPE_START = gl.constexpr(mla_row.SCALES_START), gl.constexpr(mla_row.ROPE_START)
_DECODE_PAIR = gl.constexpr("""{
    .reg .b16 half<2>; .reg .b32 halves; .reg .f32 x<2>;
    cvt.rn.f16x2.e4m3x2 halves, $2; mov.b32 {half0, half1}, halves;
    cvt.f32.f16 x0, half0; cvt.f32.f16 x1, half1; mul.f32 x0, x0, $3; mul.f32 x1, x1, $3;
    cvt.rn.bf16x2.f32 halves, x1, x0; mov.b32 {$0, $1}, halves;
}""")


@gluon.jit
def allocate_fp8():
    """Room for a tile's pairs of values and for its scales. The compiler drops what goes unused."""
    pairs = gl.allocate_shared_memory(gl.bfloat16, [KEYS, LATENT_DIM // 2], gl.NVMMASharedLayout(128, 16))
    return pairs, gl.allocate_shared_memory(gl.float32, [KEYS, _GROUPS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def fetch_fp8(pairs, scales, row_ptr, real):
    """`pairs` has the type of the decoded rows, so that it can lie in their place. An element holds two fp8 values."""
    copy_vectors(pairs, row_ptr.to(gl.pointer_type(pairs.dtype)), real)
    copy_vectors(scales, (row_ptr + _SCALES_START).to(gl.pointer_type(gl.float32)), real)
    async_copy.commit_group()


@gluon.jit
def fetch_ropes(ropes, row_ptr, real):
    copy_vectors(ropes, (row_ptr + _ROPE_START).to(gl.pointer_type(ropes.dtype)), real)
    async_copy.commit_group()


@gluon.jit
def read_fp8(pairs, scales):
    """Each group's pairs and scale. It waits for the fetch but not for the copies after it, and frees its buffers."""
    LAYOUT: gl.constexpr = rows_layout(8, 4, gl.num_warps())  # whose stores meet in no bank of shared memory
    async_copy.wait_group(1)
    barrier()
    even, odd = gl.split(gl.reshape(scales.load(rows_layout(4, 4, gl.num_warps())), [KEYS, 2, 2]))
    even, odd, groups = gl.split(even), gl.split(odd), ()
    for group in gl.static_range(_GROUPS):
        scale = gl.convert_layout(odd[group // 2] if group % 2 else even[group // 2], gl.SliceLayout(1, LAYOUT))
        groups += (pairs.slice(group * _GROUP_DIM // 2, _GROUP_DIM // 2, dim=1).load(LAYOUT), scale)
    barrier()
    return groups


@gluon.jit
def decode_fp8(latents, groups):
    for group in gl.static_range(_GROUPS):
        # Triton's own casts would first give each byte a register.
        first, second = gl.inline_asm_elementwise(
            _DECODE_PAIR, "=h,=h,h,f", [groups[2 * group], groups[2 * group + 1][:, None]],
            (latents.dtype, latents.dtype), is_pure=False, pack=1,
        )  # fmt: skip
        decoded = gl.reshape(gl.join(first, second), [KEYS, _GROUP_DIM])
        latents.slice(group * _GROUP_DIM, _GROUP_DIM, dim=1).store(decoded)
