"""A warp group's two passes for probabilities: one finds each row's stats, and one writes them and weighs the values.

In both, the tensor cores multiply the next keys while it takes the exponentials of a tile. Subtracting the maximum
comes first, since that frees the registers of the products for the next ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ...._runtime.device_functions import LOG2_E
from ...._runtime.device_gluon import barrier, tma_store
from ...hopper.rings import release, wait_until_full
from ...hopper.softmax import (
    as_operand,
    finish_acc,
    keep_in_order,
    lowest_max,
    start_products,
    tile_of_logits,
    zero_acc,
)
from ...online_softmax import normalizer_of, weight_of
from .tasks import as_block


@gluon.jit
def _softmax_stats(q, keys, step, tiles, rows, problem, CONFIG: gl.constexpr):
    """Each row's largest logit and sum of weights. And the next products, with which the second pass starts."""
    products = warpgroup_mma_wait(0, deps=[start_products(q, keys, step, CONFIG)])
    release(keys, step)
    row_max, to_base_2 = lowest_max(CONFIG), problem.unit * LOG2_E
    row_sum = gl.zeros_like(row_max)
    for tile in range(tiles):
        logits = tile_of_logits(products, rows.start + tile * CONFIG.keys, rows, problem, CONFIG)
        new_max = gl.maximum(row_max, gl.max(logits, 1))
        logits -= new_max[:, None]
        pending = start_products(q, keys, step + tile + 1, CONFIG)
        row_sum = row_sum * weight_of(row_max, new_max, problem.unit) + gl.sum(gl.exp2(logits * to_base_2), 1)
        keep_in_order(keys, step + tile + 1)
        row_max, products = new_max, warpgroup_mma_wait(0, deps=[pending])
        release(keys, step + tile + 1)
    return row_max, row_sum, products


@gluon.jit
def _stage(staging, tile):
    tma.store_wait(0)
    barrier()
    staging.store(tile)
    fence_async_shared()
    barrier()


@gluon.jit
def _store(probs, staging, task, first):
    tma_store(probs, [task.batch, task.head, task.first_query, first], as_block(staging, probs))


@gluon.jit
def _start_tile(exponents, values, step, acc, probs, staging, task, first, CONFIG: gl.constexpr):
    """Start to weigh the values and to store the probabilities. Return the product, and its operand."""
    operand = as_operand(gl.exp2(exponents), acc, staging.dtype)
    pending, stored = warpgroup_mma(operand, wait_until_full(values, step), acc, is_async=True), operand
    if CONFIG.probs_scale_log2:  # as a product in Triton, each pair would be taken apart and packed again
        factors = gl.full(operand.shape, 0.5**CONFIG.probs_scale_log2, gl.float16, operand.type.layout)
        stored = gl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [operand, factors], gl.float16, True, 2)
    _stage(staging, stored)
    _store(probs, staging, task, first)
    return pending, operand


@gluon.jit
def write_probs(q, keys, values, step, probs, staging, task, rows, problem, CONFIG: gl.constexpr):
    """Return the weighted sum of values. `step` counts tiles of values; there are twice as many of keys."""
    row_max, row_sum, products = _softmax_stats(q, keys, 2 * step, task.tiles, rows, problem, CONFIG)
    normalizer = normalizer_of(row_max, row_sum, problem.unit, problem.sinks, task.head.to(gl.int64))
    log_normalizer, to_base_2 = gl.log2(normalizer)[:, None] + CONFIG.probs_scale_log2, problem.unit * LOG2_E
    acc, k_step, first = zero_acc(CONFIG), 2 * step + task.tiles, task.start
    for tile in range(task.tiles - 1):
        logits = tile_of_logits(products, first, rows, problem, CONFIG) - row_max[:, None]
        next_products = start_products(q, keys, k_step + tile + 1, CONFIG)
        exponents = logits * to_base_2 + log_normalizer
        next_acc, operand = _start_tile(exponents, values, step + tile, acc, probs, staging, task, first, CONFIG)
        products, acc, _ = warpgroup_mma_wait(0, deps=[next_products, next_acc, operand])
        release(keys, k_step + tile + 1)
        release(values, step + tile)
        first += CONFIG.keys
    last, logits = step + task.tiles - 1, tile_of_logits(products, first, rows, problem, CONFIG) - row_max[:, None]
    exponents = logits * to_base_2 + log_normalizer
    last_acc, operand = _start_tile(exponents, values, last, acc, probs, staging, task, first, CONFIG)
    acc = finish_acc(last_acc, operand, values, last)
    if CONFIG.causal:
        _stage(staging, gl.zeros_like(operand))
        seen = task.tiles * CONFIG.keys
        for hidden in range(0, problem.k_len - seen, CONFIG.keys):
            _store(probs, staging, task, gl.where(hidden < task.start, hidden, hidden + seen))
    return acc * 0.5**CONFIG.probs_scale_log2
