"""Scattered access to shared memory, which Triton has only through inline PTX.

Each function takes the address that `allocate` gave. If that is None, as in the interpreter and on ROCm, it gets the
same result from Triton's own operations, more slowly.
"""

import triton
import triton.language as tl

from .bitmaps import count_bits, lowest_bits

# Room for 4,096 counts and one more, or for 8,192 places.
_ALLOCATE = tl.constexpr("{ .shared .align 16 .b32 words[4100]; mov.u32 $0, words; }")
_LIST_BITS = tl.constexpr("""{
    .reg .pred more; .reg .b32 word, end, bit, place;
    mov.b32 word, $1; mov.b32 end, $2;
    setp.ne.u32 more, word, 0; @!more bra DONE;
NEXT:
    bfind.u32 bit, word; add.u32 place, bit, $3; sub.u32 end, end, 2; st.shared.u16 [end], place;
    shl.b32 bit, 1, bit; xor.b32 word, word, bit;
    setp.ne.u32 more, word, 0; @more bra NEXT;
DONE:
}""")


@triton.jit
def _ptx(code: tl.constexpr, constraints: tl.constexpr, operands):
    return tl.inline_asm_elementwise(code, constraints, operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def _clear(address, BINS: tl.constexpr):
    _ptx("st.shared.v4.b32 [$1], {0, 0, 0, 0};", "=r,r", (address + 16 * tl.arange(0, BINS // 4),))


@triton.jit
def allocate(BINS: tl.constexpr):
    """Call this before loading the scores, so that no barrier keeps the first histogram waiting for the last load."""
    address = _ptx(_ALLOCATE, "=r", ())
    _clear(address, BINS)
    tl.debug_barrier()
    return address


@triton.jit
def histogram(digits, address, BINS: tl.constexpr):
    """How often each digit occurs, with digit d at `[d % 4][d // 4]`. A digit of BINS is not counted.

    The threads must meet before the next use of the memory, as they do in any reduction of these counts.
    """
    if address is None:
        counts = tl.histogram(tl.ravel(digits), BINS, mask=tl.ravel(digits < BINS))
        even, odd = tl.split(tl.reshape(counts, [BINS // 4, 2, 2]))
        even, odd = tl.split(even), tl.split(odd)
        counts = even[0], odd[0], even[1], odd[1]
    else:
        _ptx("red.shared.add.u32 [$1], 1;", "=r,r", (address + 4 * digits,))
        tl.debug_barrier()
        counts = tl.inline_asm_elementwise(
            "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r", [address + 16 * tl.arange(0, BINS // 4)],
            (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=False, pack=1,
        )  # fmt: skip
        _clear(address, BINS)
    return counts


@triton.jit
def list_places(bitmap, address):
    """Prepare for `listed_places`."""
    if address is not None:
        first = tl.arange(0, bitmap.words.shape[0]) * bitmap.word_size
        _ptx(_LIST_BITS, "=r,r,r,r", (bitmap.words, address + 2 * bitmap.ends, first))
        tl.debug_barrier()


@triton.jit
def listed_places(bitmap, index, address):
    """The member of a bitmap that has `index` others before it. Past the last member it is any number."""
    if address is None:
        WORDS: tl.constexpr = bitmap.words.shape[0]
        word = tl.zeros_like(index)
        for level in tl.static_range(9, -1, -1):
            if 2**level < WORDS:
                word += tl.where(tl.gather(bitmap.ends, word + (2**level - 1), 0) <= index, 2**level, 0)
        bits = tl.gather(bitmap.words, word, 0)
        bits ^= lowest_bits(bits, index - (tl.gather(bitmap.ends, word, 0) - count_bits(bits)))
        place = word * bitmap.word_size + count_bits(bits ^ (bits - 1)) - 1
    else:
        place = _ptx("ld.shared.u16 $0, [$1];", "=r,r", (address + 2 * index,))
    return place
