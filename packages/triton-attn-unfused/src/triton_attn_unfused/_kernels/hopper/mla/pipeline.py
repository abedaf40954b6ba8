"""The buffers and barriers between the warps of a program.

A task's keys come in tiles of 64. A program may take several tasks in turn, and `step` counts its tiles through all of
them. Step s uses stage `s % 2`. "Heads" are a task's rows, which in paged attention may belong to several queries.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...._runtime import row_formats
from ...._runtime.device_gluon import UNSWIZZLED_1D
from ...mla_tiles import MLA_KEYS
from ..buffers import allocate_barriers, least

KEYS, LATENT_DIM, ROPE_DIM = map(gl.constexpr, (MLA_KEYS, row_formats.LATENT_DIM, row_formats.ROPE_DIM))


class Shared(NamedTuple):
    q_latent: Any
    q_rope: Any
    # These have two stages.
    latents: Any
    ropes: Any
    real: Any  # whether each key is not padding
    tiles_left: Any  # in the task, after this one
    # These pass from the softmax to the sum of values.
    weights: Any  # [heads, keys]
    rescale: Any  # for each head's sums, before these weights are added
    least_rescale: Any  # among each warp's heads
    normalizer: Any  # for each head's sums, at the end of the task
    # These are barriers.
    loaded: Any  # a stage is full
    weighed: Any  # a step's weights are ready, and it needs q no more
    free: Any  # a stage and the weights have served
    finished: Any  # a task's normaliser is ready


@gluon.jit
def allocate(dtype: gl.constexpr, HEADS: gl.constexpr, NORMALIZES: gl.constexpr):
    """The loading warps call this."""
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return Shared(
        gl.allocate_shared_memory(dtype, [1, HEADS, LATENT_DIM], SWIZZLED),
        gl.allocate_shared_memory(dtype, [1, HEADS, ROPE_DIM], SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, KEYS, LATENT_DIM], SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, KEYS, ROPE_DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.int32, [2, KEYS], UNSWIZZLED_1D),
        gl.allocate_shared_memory(gl.int32, [2, 1], UNSWIZZLED_1D),
        gl.allocate_shared_memory(dtype, [HEADS, KEYS], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [HEADS], UNSWIZZLED_1D),
        gl.allocate_shared_memory(gl.float32, [4], UNSWIZZLED_1D),
        gl.allocate_shared_memory(gl.float32, [HEADS], UNSWIZZLED_1D),
        allocate_barriers(
            2, 32 * gl.num_warps() + 1
        ),  # each thread's asynchronous copies, and then all ordinary stores
        allocate_barriers(1, 1),
        allocate_barriers(2, 1),
        allocate_barriers(1, 1, IS_USED=NORMALIZES),
    )


@gluon.jit
def wait_until_served(shared, step):
    """Until a step's stage and weights are free. A step of -1 or -2 passes at once."""
    mbarrier.wait(shared.free.index(step & 1), step >> 1 & 1)


@gluon.jit
def tiles_after(shared, step):
    """How many tiles of its task follow a step. Only a reduction can turn a buffer's one element into a scalar."""
    return least(shared.tiles_left.index(step & 1))
