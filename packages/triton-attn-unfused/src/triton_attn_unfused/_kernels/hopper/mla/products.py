"""The two products of a step, and the weights that pass from the warps of the first to those of the second.

wgmma multiplies 64 rows at a time. With 64 heads, those are the heads. With fewer, both products are transposed, so
that the rows are keys in the first and the latent's dims in the second. `CONFIG.head_axis` is 0 or 1 accordingly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...._runtime.device_gluon import arrive_together, opaque_zero
from ..buffers import least
from ..layouts import wgmma_layout
from .pipeline import KEYS, LATENT_DIM, tiles_after, wait_until_served

# A row's maximum may lag this far behind, in base 2, so that most tiles rescale nothing. Weights then reach 256.
RESCALE_THRESHOLD = gl.constexpr(8.0)


@gluon.jit
def heads_first(x, CONFIG: gl.constexpr):
    return x if CONFIG.head_axis == 0 else x.permute((1, 0))


@gluon.jit
def _add_logits(q, keys, logits, IS_FIRST: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.head_axis == 0:
        logits = warpgroup_mma(q, keys.permute((1, 0)), logits, use_acc=not IS_FIRST, is_async=True)
    else:
        logits = warpgroup_mma(keys, q.permute((1, 0)), logits, use_acc=not IS_FIRST, is_async=True)
    return logits


@gluon.jit
def tile_of_logits(shared, step, scale, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """A step's scaled logits, with -inf for padding, and how many tiles follow in its task."""
    stage, zero = step & 1, opaque_zero(step)
    mbarrier.wait(shared.loaded.index(stage), step >> 1 & 1)
    fence_async_shared()
    logits = gl.zeros([KEYS, CONFIG.heads], gl.float32, LAYOUT)
    logits = _add_logits(shared.q_latent.index(zero), shared.latents.index(stage), logits, True, CONFIG)
    if CONFIG.has_rope:
        logits = _add_logits(shared.q_rope.index(zero), shared.ropes.index(stage), logits, False, CONFIG)
    has_padding, tiles_left = least(shared.real.index(stage)) == 0, tiles_after(shared, step)
    logits = warpgroup_mma_wait(0, deps=[logits]) * scale
    if has_padding:
        real = shared.real.index(stage).load(gl.SliceLayout(CONFIG.head_axis, LAYOUT))
        logits = gl.where(gl.expand_dims(real, CONFIG.head_axis) != 0, logits, float("-inf"))
    return logits, tiles_left


@gluon.jit
def pass_weights_on(shared, step, weights, rescale, CONFIG: gl.constexpr):
    if CONFIG.head_axis == 0:
        least_rescale = gl.min(gl.reshape(rescale, [4, 16]), 1)
    wait_until_served(shared, step - 1)
    shared.weights.store(heads_first(weights, CONFIG))
    shared.rescale.store(rescale)
    if CONFIG.head_axis == 0:
        shared.least_rescale.store(least_rescale)
    fence_async_shared()
    arrive_together(shared.weighed.index(0))


@gluon.jit
def zero_acc(CONFIG: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    if CONFIG.head_axis == 0:  # ptxas refuses one wgmma that needs more registers than the launch gives a thread
        acc = gl.zeros([CONFIG.heads, LATENT_DIM], gl.float32, wgmma_layout(4, WARPS // 4, 128))
    else:
        acc = gl.zeros([LATENT_DIM, CONFIG.heads], gl.float32, wgmma_layout(WARPS, 1, CONFIG.heads))
    return acc


@gluon.jit
def times_each_head(acc, factors, CONFIG: gl.constexpr):
    DIM_AXIS: gl.constexpr = 1 - CONFIG.head_axis
    return acc * gl.expand_dims(factors.load(gl.SliceLayout(DIM_AXIS, acc.type.layout)), DIM_AXIS)


@gluon.jit
def add_values(shared, step, acc, CONFIG: gl.constexpr):
    """Return `acc` with this step's values, and how many tiles follow in its task."""
    latents = shared.latents.index(step & 1)
    mbarrier.wait(shared.weighed.index(0), step & 1)
    if CONFIG.head_axis == 0:
        if least(shared.least_rescale) < 1.0:
            acc = times_each_head(acc, shared.rescale, CONFIG)
        pending = warpgroup_mma(shared.weights, latents, acc, is_async=True)
    else:
        acc = times_each_head(acc, shared.rescale, CONFIG)
        pending = warpgroup_mma(latents.permute((1, 0)), shared.weights.permute((1, 0)), acc, is_async=True)
    tiles_left = tiles_after(shared, step)
    return warpgroup_mma_wait(0, deps=[pending]), tiles_left
