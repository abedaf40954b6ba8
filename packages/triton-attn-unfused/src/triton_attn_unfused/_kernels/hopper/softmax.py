"""A warp group's online softmax over a run of key tiles, for dense attention and for paged prefill.

While it takes the softmax of one tile, the tensor cores multiply the weights of the tile before by their values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..logits import LOWEST_MAX, logits_of, softmax_step
from .layouts import least, wgmma_layout
from .rings import GROUP_ROWS, release, stage_of, wait_until_full


@gluon.jit
def own_rows(CONFIG: gl.constexpr):
    """An `arange` over a warp group's rows, laid out as the rows of its logits are."""
    return gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, wgmma_layout(4, 1, CONFIG.keys)))


@gluon.jit
def zero_sums(CONFIG: gl.constexpr):
    return gl.zeros([GROUP_ROWS, CONFIG.v_block], gl.float32, wgmma_layout(4, 1, CONFIG.v_block))


@gluon.jit
def for_each_row(per_row, sums):
    return gl.convert_layout(per_row, gl.SliceLayout(1, sums.type.layout))[:, None]


@gluon.jit
def as_operand(weights, sums, dtype: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, sums.type.layout, 2))


@gluon.jit
def start_products(q, keys, step, CONFIG: gl.constexpr):
    zeros = gl.zeros([GROUP_ROWS, CONFIG.keys], gl.float32, wgmma_layout(4, 1, CONFIG.keys))
    tile = wait_until_full(keys, step)
    if CONFIG.paged:  # whose tiles are not written by TMA
        fence_async_shared()
    return warpgroup_mma(q, tile.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def start_sums(weights, values, step, sums):
    """The values must be there."""
    return warpgroup_mma(weights, values.buffers.index(stage_of(values, step)), sums, is_async=True)


@gluon.jit
def finish_sums(pending, weights, values, step):
    sums, _ = warpgroup_mma_wait(0, deps=[pending, weights])
    release(values, step)
    return sums


@gluon.jit
def finish_logits(pending, LATER: gl.constexpr, keys, real, step, first, rows, problem, k_scale, CONFIG: gl.constexpr):
    """The logits of the keys from `first`. LATER products were started after these. `real` marks those of a cache."""
    if CONFIG.paged:
        real = real.index(stage_of(keys, step))
        has_padding = least(real) == 0
    products = warpgroup_mma_wait(LATER, deps=[pending])
    BY_KEY: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    if not CONFIG.paged:
        release(keys, step)
    if k_scale is not None:
        products *= k_scale
    logits = logits_of(products, first, gl.arange(0, CONFIG.keys, BY_KEY), rows, problem, CONFIG)
    if CONFIG.paged:
        if has_padding:
            logits = gl.where(real.load(BY_KEY)[None, :] != 0, logits, float("-inf"))
        release(keys, step)
    return logits


@gluon.jit
def online_softmax(q, keys, values, real, step, tiles, rows, problem, k_scale, CONFIG: gl.constexpr):
    """Each row's largest logit, and against it the sum of its weights and their weighted sum of values.

    It takes at least one tile, and as many as `tiles`, from `rows.start` on.
    """
    pending, sums = start_products(q, keys, step, CONFIG), zero_sums(CONFIG)
    logits = finish_logits(pending, 0, keys, real, step, rows.start, rows, problem, k_scale, CONFIG)
    lowest = gl.full([GROUP_ROWS], LOWEST_MAX, gl.float32, gl.SliceLayout(1, logits.type.layout))
    row_max, weights, _ = softmax_step(logits, lowest, problem.unit)
    row_sum, operand = gl.sum(weights, 1), as_operand(weights, sums, q.dtype)
    if CONFIG.v_wait == 0:
        wait_until_full(values, step)
    for tile in range(1, tiles):
        if CONFIG.v_wait == 1:
            wait_until_full(values, step + tile - 1)
        next_products = start_products(q, keys, step + tile, CONFIG)
        if CONFIG.v_wait == 2:
            wait_until_full(values, step + tile - 1)
        next_sums = start_sums(operand, values, step + tile - 1, sums)
        first = rows.start + tile * CONFIG.keys
        logits = finish_logits(next_products, 1, keys, real, step + tile, first, rows, problem, k_scale, CONFIG)
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        wait_until_full(values, step + tile - (1 if CONFIG.v_wait else 0))  # a loop, which keeps ptxas from waiting for the sums before the softmax
        sums = finish_sums(next_sums, operand, values, step + tile - 1) * for_each_row(rescale, sums)
        operand = as_operand(weights, sums, q.dtype)
    last = step + tiles - 1
    wait_until_full(values, last)
    if CONFIG.paged:
        fence_async_shared()
    return row_max, row_sum, finish_sums(start_sums(operand, values, last, sums), operand, values, last)
