# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""What Gluon kernels share, and the names that differ between releases. Import it only where `runs_gluon` holds."""

import os

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from .gpu import TRITON_RELEASE

barrier = gl.barrier if TRITON_RELEASE >= (3, 7) else gl.thread_barrier
async_load = async_copy.async_load if TRITON_RELEASE >= (3, 8) else async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret" if TRITON_RELEASE >= (3, 9) else "_reinterpret")
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # an element for each thread of a warp group
UNSWIZZLED_1D = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
UNSWIZZLED_2D = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))

_FOR_RACECHECK = gl.constexpr(os.environ.get("COMPILE_FOR_RACECHECK") == "1")  # the `sanitizer` session sets it


@gluon.jit
def arrive_together(signal):
    """One arrival at an mbarrier, once all of these warps are here."""
    if _FOR_RACECHECK:  # Racecheck orders only threads that arrive themselves. This arrival changes no count.
        async_copy.mbarrier_arrive(signal)
    barrier()
    mbarrier.arrive(signal)


@gluon.jit
def uniform(number):
    """An int32 that is the same in every thread. Unless ptxas can see that, a loop on it uses no uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def opaque_zero(number):
    """Zero, from an int32 that is not negative, as the index of a lone buffer.

    Given a constant index, the compiler keeps wgmma's descriptors in registers, and spills them.
    """
    return number >> 31


@gluon.jit
def copy_vectors(buffer, start_ptr, exists, DIM: gl.constexpr = None):
    """Start copying contiguous vectors to the rows of a buffer, with zeros where there is none, and past any DIM."""
    column, mask = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, start_ptr.type.layout.parent)), exists[:, None]
    if DIM is not None and buffer.shape[1] > DIM:
        mask &= column[None, :] < DIM
    async_load(buffer, start_ptr[:, None] + column[None, :], mask)


@gluon.jit
def split_columns(x, WIDTH: gl.constexpr):
    """`[rows, n * WIDTH]` as a tuple of n `[rows, WIDTH]`, for n up to 32. Each thread must hold a share of all n."""
    parts = (x,)
    for level in gl.static_range(5):
        if x.shape[1] >> level > WIDTH:
            halves = ()
            for i in gl.static_range(len(parts)):
                by_half = gl.reshape(parts[i], [x.shape[0], 2, x.shape[1] >> level + 1])
                halves += gl.split(gl.permute(by_half, (0, 2, 1)))
            parts = halves
    return parts
