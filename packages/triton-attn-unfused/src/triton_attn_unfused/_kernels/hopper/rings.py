"""Rings of buffers in shared memory, which the loading warps fill and the warp groups use in the same order.

`step` counts a ring's tiles through all of a program's tasks.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..._runtime.device_gluon import arrive_together
from .. import warp_group_tiles
from .buffers import allocate_barriers, allocate_tiles

GROUP_ROWS, WARP_GROUPS = map(gl.constexpr, (warp_group_tiles.GROUP_ROWS, warp_group_tiles.WARP_GROUPS))
FIRST_GROUP, SECOND_GROUP = gl.constexpr(0), gl.constexpr(1)


class Ring(NamedTuple):
    buffers: Any
    full: Any  # a barrier for each buffer
    free: Any


@gluon.jit
def _ring(buffers, USERS: gl.constexpr):
    return Ring(buffers, allocate_barriers(buffers.shape[0], 1), allocate_barriers(buffers.shape[0], USERS))


@gluon.jit
def allocate_rings(dtype: gl.constexpr, CONFIG: gl.constexpr):
    """For queries, keys and values. The warp groups take turns in the first ring."""
    return (
        _ring(allocate_tiles(dtype, CONFIG.q_stages * WARP_GROUPS, GROUP_ROWS, CONFIG.dim_block), 1),
        _ring(allocate_tiles(dtype, CONFIG.stages, CONFIG.keys, CONFIG.dim_block), WARP_GROUPS),
        _ring(allocate_tiles(dtype, CONFIG.stages, CONFIG.keys, CONFIG.v_block), WARP_GROUPS),
    )


@gluon.jit
def stage_of(ring, step):
    return (gl.cast(step, gl.uint32) % ring.buffers.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring, step):
    return (gl.cast(step, gl.uint32) // ring.buffers.shape[0]).to(gl.int32) & 1


@gluon.jit
def buffer_of(ring, step):
    return ring.buffers.index(stage_of(ring, step))


@gluon.jit
def wait_until_free(ring, step):
    """Return the step's buffer, and the barrier that says it is full."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.free.index(stage), _phase(ring, step) ^ 1)
    return ring.buffers.index(stage), ring.full.index(stage)


@gluon.jit
def wait_until_full(ring, step):
    stage = stage_of(ring, step)
    mbarrier.wait(ring.full.index(stage), _phase(ring, step))
    return ring.buffers.index(stage)


@gluon.jit
def release(ring, step):
    arrive_together(ring.free.index(stage_of(ring, step)))
