"""A warp group's online softmax over a run of key tiles, for dense attention and for paged prefill.

While it takes the softmax of one tile, the tensor cores multiply the weights of the tile before by their values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._runtime.device_gluon import barrier
from ..logits import logits_of
from ..online_softmax import LOWEST_MAX, softmax_step
from .buffers import least
from .layouts import rows_layout, wgmma_layout
from .rings import GROUP_ROWS, buffer_of, release, stage_of, wait_until_full


@gluon.jit
def own_rows(CONFIG: gl.constexpr):
    """An `arange` over a warp group's rows, laid out as the rows of its logits are."""
    return gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, wgmma_layout(4, 1, CONFIG.keys)))


@gluon.jit
def lowest_max(CONFIG: gl.constexpr):
    return gl.full([GROUP_ROWS], LOWEST_MAX, gl.float32, gl.SliceLayout(1, wgmma_layout(4, 1, CONFIG.keys)))


@gluon.jit
def zero_acc(CONFIG: gl.constexpr):
    return gl.zeros([GROUP_ROWS, CONFIG.v_block], gl.float32, wgmma_layout(4, 1, CONFIG.v_block))


@gluon.jit
def times_each_row(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def as_operand(weights, acc, dtype: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def keep_in_order(ring, step):
    """Wait again for a full buffer. That is a loop, which keeps ptxas from waiting for a wgmma before earlier work."""
    wait_until_full(ring, step)


@gluon.jit
def start_products(q, keys, step, CONFIG: gl.constexpr):
    tile = wait_until_full(keys, step)
    if CONFIG.paged:  # whose tiles are not written by TMA
        fence_async_shared()
    zeros = gl.zeros([GROUP_ROWS, CONFIG.keys], gl.float32, wgmma_layout(4, 1, CONFIG.keys))
    return warpgroup_mma(q, tile.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def finish_acc(pending, weights, values, step):
    acc, _ = warpgroup_mma_wait(0, deps=[pending, weights])
    release(values, step)
    return acc


@gluon.jit
def tile_of_logits(products, first, rows, problem, CONFIG: gl.constexpr):
    column = gl.arange(0, CONFIG.keys, gl.SliceLayout(0, products.type.layout))
    return logits_of(products, first, column, rows, problem, CONFIG)


@gluon.jit
def _finish_logits(pending, LATER: gl.constexpr, keys, real, step, first, rows, problem, k_scale, CONFIG: gl.constexpr):
    """Those of the keys from `first`. LATER other products were started after these."""
    if CONFIG.paged:
        is_real = real.index(stage_of(keys, step))
        has_padding = least(is_real) == 0
        logits = tile_of_logits(warpgroup_mma_wait(LATER, deps=[pending]) * k_scale, first, rows, problem, CONFIG)
        if has_padding:
            logits = gl.where(is_real.load(gl.SliceLayout(0, logits.type.layout))[None, :] != 0, logits, float("-inf"))
        release(keys, step)
    else:
        products = warpgroup_mma_wait(LATER, deps=[pending])
        release(keys, step)
        logits = tile_of_logits(products, first, rows, problem, CONFIG)
    return logits


@gluon.jit
def online_softmax(q, keys, values, step, tiles, rows, problem, CONFIG: gl.constexpr, real=None, k_scale=None):
    """Each row's largest logit, and against it the sum of its weights and their weighted sum of values.

    It takes `tiles` of keys from `rows.start`, and at least one. For a paged cache, `real` marks those that are not
    padding, and `k_scale` multiplies them.
    """
    pending, acc = start_products(q, keys, step, CONFIG), zero_acc(CONFIG)
    logits = _finish_logits(pending, 0, keys, real, step, rows.start, rows, problem, k_scale, CONFIG)
    row_max, weights, _ = softmax_step(logits, lowest_max(CONFIG), problem.unit)
    row_sum = gl.sum(weights, 1)
    for tile in range(1, tiles):
        first, earlier, operand = rows.start + tile * CONFIG.keys, step + tile - 1, as_operand(weights, acc, q.dtype)
        wait_until_full(values, earlier)
        next_products = start_products(q, keys, step + tile, CONFIG)
        next_acc = warpgroup_mma(operand, buffer_of(values, earlier), acc, is_async=True)
        logits = _finish_logits(next_products, 1, keys, real, step + tile, first, rows, problem, k_scale, CONFIG)
        row_max, weights, rescale = softmax_step(logits, row_max, problem.unit)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        keep_in_order(values, earlier)
        acc = times_each_row(finish_acc(next_acc, operand, values, earlier), rescale)
    last, operand = step + tiles - 1, as_operand(weights, acc, q.dtype)
    last_values = wait_until_full(values, last)
    if CONFIG.paged:
        fence_async_shared()
    return (
        row_max,
        row_sum,
        finish_acc(warpgroup_mma(operand, last_values, acc, is_async=True), operand, values, last),
    )


@gluon.jit
def to_store_layout_and_release(result, queries, q_step):
    """A result in q's dtype, laid out for stores of 16 bytes. It passes through the queries' buffer, and frees that."""
    staging = buffer_of(queries, q_step)
    if result.shape[1] < staging.shape[1]:
        staging = staging.slice(0, result.shape[1], 1)
    staging.store(result.to(staging.dtype))
    barrier()
    vectors = staging.load(rows_layout(8, 8, 4))
    fence_async_shared()
    release(queries, q_step)
    return vectors
