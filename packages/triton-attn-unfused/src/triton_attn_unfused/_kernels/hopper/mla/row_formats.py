"""Quantised rows, in three steps: copy their codes and scales to shared memory, read them, and store them decoded.

Loads straight to registers would be simpler, but they wait in L1, and shared memory leaves too little of that.
Codes are copied as pairs of bytes with the type of the decoded rows, so that they can lie in those rows' place.
They are decoded in parts of 64 values, of which each of four threads takes 16 neighbours, all with one scale.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime.device_fp4 import decode_fp4
from ...._runtime.device_gluon import UNSWIZZLED_2D, barrier, copy_vectors, split_columns
from ...._runtime.device_row_formats import E8M0, FLOAT32, rope_start, scales_start
from ..layouts import rows_layout
from .pipeline import KEYS, LATENT_DIM, ROPE_DIM

_PART = gl.constexpr(64)
_DECODE_PAIR = gl.constexpr("""{
    .reg .b16 half<2>; .reg .b32 halves; .reg .f32 x<2>;
    cvt.rn.f16x2.e4m3x2 halves, $2; mov.b32 {half0, half1}, halves;
    cvt.f32.f16 x0, half0; cvt.f32.f16 x1, half1; mul.f32 x0, x0, $3; mul.f32 x1, x1, $3;
    cvt.rn.bf16x2.f32 halves, x1, x0; mov.b32 {$0, $1}, halves;
}""")


@gluon.constexpr_function
def _parts_layout(pairs, warps):
    """For `[rows, 4 threads, pairs]`. Its stores meet in no bank of shared memory."""
    return gl.BlockedLayout([1, 1, pairs], [8, 4, 1], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def allocate_staging(SCALE_WORDS: gl.constexpr):
    """Room for a tile's codes and for its scales. The compiler drops what goes unused."""
    pairs = gl.allocate_shared_memory(gl.bfloat16, [KEYS, LATENT_DIM // 2], gl.NVMMASharedLayout(128, 16))
    return pairs, gl.allocate_shared_memory(gl.int32, [KEYS, max(SCALE_WORDS, 1)], UNSWIZZLED_2D)


@gluon.jit
def _in_use(pairs, scales, ROW: gl.constexpr):
    """Where a format has fewer than 512 codes, the start of its rope is copied along with them, and never read."""
    return pairs.slice(0, LATENT_DIM * ROW.code_bits // 16, dim=1), scales.slice(0, ROW.scale_bytes // 4, dim=1)


@gluon.jit
def fetch_codes(pairs, scales, row_ptr, real, slot, pages, ROW: gl.constexpr):
    pairs, scales = _in_use(pairs, scales, ROW)
    copy_vectors(pairs, row_ptr.to(gl.pointer_type(pairs.dtype)), real)
    copy_vectors(scales, scales_start(row_ptr, slot, pages, ROW).to(gl.pointer_type(gl.int32)), real)
    async_copy.commit_group()


@gluon.jit
def fetch_ropes(latents, ropes, row_ptr, real, ROW: gl.constexpr, HAS_ROPE: gl.constexpr):
    if ROW.quantized < LATENT_DIM:
        copy_vectors(latents.slice(ROW.quantized, ROPE_DIM, dim=1), rope_start(row_ptr, ROW), real)
    elif HAS_ROPE:
        copy_vectors(ropes, rope_start(row_ptr, ROW), real)
    async_copy.commit_group()


@gluon.jit
def read_codes(pairs, scales, ROW: gl.constexpr):
    """It waits for the fetch but not for the copies after it, and frees its buffers."""
    pairs, scales = _in_use(pairs, scales, ROW)
    async_copy.wait_group(1)
    barrier()
    words = scales.load(rows_layout(scales.shape[1], 4, gl.num_warps()))
    codes = pairs.load(rows_layout(ROW.code_bits, 4, gl.num_warps()))
    barrier()
    return codes, words


@gluon.jit
def _part_scales(words, PART: gl.constexpr, LAYOUT: gl.constexpr, ROW: gl.constexpr):
    """Each row's and thread's scale in a part, `[rows, 4, 1]`."""
    SCALES: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    SCALES_PER_WORD: gl.constexpr = 1 if ROW.scale == FLOAT32 else 4
    word = gl.reshape(words[PART * _PART // ROW.group // SCALES_PER_WORD], [KEYS])
    word = gl.convert_layout(word, gl.SliceLayout(1, SCALES), assert_trivial=True)[:, None]
    if ROW.scale == FLOAT32:
        scales = word.to(gl.float32, bitcast=True)
    else:
        group = (PART * _PART + 16 * gl.arange(0, 4, gl.SliceLayout(0, SCALES))) // ROW.group
        byte = word >> (group % 4 * 8)[None, :] & 255
        if ROW.scale == E8M0:
            scales = (byte << 23).to(gl.float32, bitcast=True)
        else:
            scales = byte.to(gl.uint8).to(gl.float8e4nv, bitcast=True).to(gl.float32)
    return scales[:, :, None]


@gluon.jit
def _decode_part(parts, words, PART: gl.constexpr, ROW: gl.constexpr):
    LAYOUT: gl.constexpr = _parts_layout(ROW.code_bits, gl.num_warps())
    pairs = gl.convert_layout(gl.reshape(parts[PART], [KEYS, 4, ROW.code_bits]), LAYOUT, assert_trivial=True)
    scales = _part_scales(words, PART, LAYOUT, ROW)
    if ROW.code_bits == 4:
        bits = pairs.to(gl.int16, bitcast=True).to(gl.int32)
        even = gl.join(decode_fp4(bits) * scales, decode_fp4(bits >> 8) * scales).to(gl.bfloat16)
        odd = gl.join(decode_fp4(bits >> 4) * scales, decode_fp4(bits >> 12) * scales).to(gl.bfloat16)
    else:  # Triton's own casts would first give each byte a register
        even, odd = gl.inline_asm_elementwise(
            _DECODE_PAIR, "=h,=h,h,f", [pairs, scales], (gl.bfloat16, gl.bfloat16), is_pure=False, pack=1
        )
    return gl.reshape(gl.join(even, odd), [KEYS, _PART])


@gluon.jit
def decode_codes(latents, codes, scale_words, ROW: gl.constexpr):
    parts, words = split_columns(codes, 4 * ROW.code_bits), split_columns(scale_words, 1)
    for i in gl.static_range(0, ROW.quantized // _PART, 2):  # two at a time, since Triton puts a barrier between stores
        decoded = _decode_part(parts, words, i, ROW)
        if (i + 1) * _PART < ROW.quantized:
            both = gl.join(decoded, _decode_part(parts, words, i + 1, ROW))
            decoded = gl.reshape(gl.permute(both, (0, 2, 1)), [KEYS, 2 * _PART])
        latents.slice(i * _PART, decoded.shape[1], dim=1).store(decoded)
