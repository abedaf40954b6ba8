# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Triton functions that kernels of several packages call. Importing this needs Triton."""

import triton
import triton.language as tl

from .backend import interpreting

INTERPRETED = tl.constexpr(interpreting())
LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_FLOAT32 = tl.constexpr(-3.4028234663852886e38)


def _interpreted_range(*bounds: int | tl.tensor, num_stages: int | None = None) -> range:
    """Up to Triton 3.6, the interpreter cannot loop to a run-time bound under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


runtime_range = _interpreted_range if interpreting() else tl.range


@triton.jit
def wait_for_earlier_kernels(OVERLAP: tl.constexpr):
    """Every kernel calls this before it touches memory. `Launch` supplies OVERLAP."""
    # No kernel signals that it is done early: a later one from another library may not wait as these do.
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """A multiple of ALIGN, unchanged, in a form that lets the compiler see it and widen its loads."""
    return value // ALIGN * ALIGN


@triton.jit
def rounded_to(x, dtype: tl.constexpr):
    """float32 to `dtype`, to nearest even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def unravel(index, sizes, strides):
    """The offset of each int64 `index` along the axes that `merged_axes` gives."""
    offset = index * 0
    for axis in tl.static_range(len(sizes) - 1):
        offset += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return offset + index * strides[len(sizes) - 1]


@triton.jit
def is_real(slot, num_slots, skip_slot):
    """Which slots are not padding."""
    return (slot >= 0) & (slot < num_slots) & (slot != skip_slot)


@triton.jit
def request_span(cu_seqlens_ptr, stride, request, exists, total):
    """A request's first packed row, the one past its last, and whether they lie in order within `total`."""
    entry_ptr = cu_seqlens_ptr + request.to(tl.int64) * stride
    start = tl.load(entry_ptr, mask=exists, other=-1)
    end = tl.load(entry_ptr + stride, mask=exists, other=-1)
    return start, end, (start >= 0) & (start <= end) & (end <= total)


@triton.jit
def find_owner(cu_seqlens_ptr, stride, num_requests, row, total):
    """The request that owns each packed row, that request's first row, and whether there is such a request."""
    # Bisect for the last request that starts at or before the row. It stays in range whatever the entries hold.
    request = (row * 0).to(tl.int32)
    candidates = num_requests
    while candidates > 1:
        half = candidates // 2
        start = tl.load(cu_seqlens_ptr + (request + half).to(tl.int64) * stride)
        request = tl.where(start <= row, request + half, request)
        candidates -= half
    start, end, in_order = request_span(cu_seqlens_ptr, stride, request, request < num_requests, total)
    return request, start, in_order & (start <= row) & (row < end)
