"""Buffers and barriers in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..._runtime.device_gluon import UNSWIZZLED_1D


@gluon.jit
def allocate_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def allocate_numbers(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    """So many plain vectors."""
    return gl.allocate_shared_memory(dtype, [COUNT, LENGTH], UNSWIZZLED_1D)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr, IS_USED: gl.constexpr = True):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    # Triton gives an unused barrier's memory to another buffer, which PTX forbids once the barrier is initialised.
    for i in gl.static_range(COUNT if IS_USED else 0):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def least(buffer):
    """The least of a few numbers in shared memory, which every warp reads for itself."""
    EACH: gl.constexpr = buffer.shape[0] if buffer.shape[0] <= 4 else buffer.shape[0] // 32
    return gl.min(buffer.load(gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0])), 0)
