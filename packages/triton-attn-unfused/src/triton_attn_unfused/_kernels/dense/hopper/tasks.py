"""The tasks of a program, and the warp that brings their queries, keys and values by TMA.

A task is a tile of one head's queries. A program takes several, and loads the next while it ends the last.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...._runtime.device_gluon import reinterpret, tma_load, uniform
from ...._runtime.plan import Descriptor
from ...._runtime.sizes import where
from ...hopper.rings import GROUP_ROWS, WARP_GROUPS, wait_until_free
from ...logits import visible_keys


class Task(NamedTuple):
    batch: Any
    head: Any
    first_query: Any
    start: Any  # of the keys that it sees
    tiles: Any  # of those, and at least one


def descriptor(tensor: torch.Tensor, axes: tuple[int, ...], rows: int, columns: int) -> Descriptor:
    """For tiles of a tensor whose `axes` are its batch, heads, rows and columns. Past an edge, TMA reads zeros."""
    shape = tuple(tensor.shape[axis] for axis in axes)
    strides = (*(where(tensor.shape[axis] > 1, tensor.stride(axis), 8) for axis in axes[:3]), 1)
    return Descriptor(tensor, shape, strides, (1, 1, rows, columns), gl.NVMMASharedLayout(128, 16, rank=4))


@gluon.jit
def as_block(buffer, descriptor):
    return reinterpret(buffer, buffer.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def first_index(paired):
    """`paired` is 1 if programs take their tasks two at a time, and otherwise 0."""
    return uniform(gl.program_id(0) << paired)


@gluon.jit
def next_index(index, paired):
    return uniform(gl.where((~index & paired) != 0, index + 1, index - paired + (gl.num_programs(0) << paired)))


@gluon.jit
def find_task(problem, index, paired, CONFIG: gl.constexpr):
    """Later queries, which may see more keys, come first. In a pair, an earlier tile makes up for a later one."""
    row_tiles, heads = gl.cdiv(problem.q_len, CONFIG.rows), problem.kv_heads * CONFIG.group
    place, rest = index % row_tiles, index // row_tiles
    first_query = gl.where((place & paired) != 0, place >> 1, row_tiles - 1 - (place >> paired)) * CONFIG.rows
    lowest, highest = first_query + problem.offset, first_query + problem.offset + CONFIG.rows - 1
    start, end = visible_keys(lowest, highest, problem.k_len, problem.window, CONFIG.causal, CONFIG.keys)
    tiles = uniform(gl.maximum(gl.cdiv(end - start, CONFIG.keys), 1))
    return Task(rest // heads, rest % heads, first_query, start, tiles)


@gluon.jit
def _load_tile(descriptor, ring, step, batch, head, first):
    buffer, full = wait_until_free(ring, step)
    mbarrier.expect(full, 2 * buffer.numel)
    tma_load(descriptor, [batch, head, first, 0], full, as_block(buffer, descriptor))


@gluon.jit
def load_tiles(problem, tasks, paired, q, k, v, queries, keys, values, PASSES: gl.constexpr, CONFIG: gl.constexpr):
    """Only the last of the PASSES over the keys has values."""
    index, q_step, k_step, v_step = first_index(paired), 0, 0, 0
    while index < tasks:
        task = find_task(problem, index, paired, CONFIG)
        for group in gl.static_range(WARP_GROUPS):
            _load_tile(q, queries, q_step + group, task.batch, task.head, task.first_query + group * GROUP_ROWS)
        for done in gl.static_range(PASSES):
            for tile in range(task.tiles):
                first = task.start + tile * CONFIG.keys
                _load_tile(k, keys, k_step + tile, task.batch, task.head // CONFIG.group, first)
                if done == PASSES - 1:
                    _load_tile(v, values, v_step + tile, task.batch, task.head // CONFIG.group, first)
            k_step += task.tiles
        index, q_step, v_step = next_index(index, paired), q_step + WARP_GROUPS, v_step + task.tiles
