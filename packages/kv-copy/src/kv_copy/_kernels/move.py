"""`cache[dst_slots[pair]] = cache[src_slots[pair]]` in every cache of a list, directly or through scratch memory.

The caches' addresses are kernel arguments, so no table has to be copied to the device or kept alive for a graph.
Caches that are cut alike form a run, and the kernel has a branch for each run.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import is_real, wait_for_earlier_kernels
from .._runtime.launch import Launch
from .._runtime.memory import Launcher, with_scratch
from .._runtime.plans import picker
from . import pieces
from .pieces import Cut, cache_offsets, cut_rows, slot_arguments, tile_pieces

TILE_BYTES = 8192  # more than a plain copy's, since each program must also find its cache

_TILE_BYTES = tl.constexpr(TILE_BYTES)


@triton.jit
def _choose(cache_ptrs, index, FIRST: tl.constexpr, STOP: tl.constexpr):
    """`cache_ptrs[index]`. A tuple takes only constant indices; two levels keep the comparisons few."""
    cache_ptr = cache_ptrs[FIRST]
    for block in tl.static_range(FIRST, STOP, 8):
        if (index - FIRST) // 8 == (block - FIRST) // 8:
            for i in tl.static_range(block, block + 8):
                if i < STOP:
                    cache_ptr = tl.where(index == i, cache_ptrs[i], cache_ptr)
    return cache_ptr


@triton.jit
def _move_tile(
    tile, cache_ptr, src_slots_ptr, dst_slots_ptr, scratch_ptr, pairs, num_slots, slots_strides, strides,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr,
    READ: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    pair, head, piece = tile_pieces(tile, HEADS, HEAD_PIECES, TILE)
    src_slot = tl.load(src_slots_ptr + pair * slots_strides[0], mask=pair < pairs, other=-1)
    dst_slot = tl.load(dst_slots_ptr + pair * slots_strides[1], mask=pair < pairs, other=-1)
    real = (is_real(src_slot, num_slots, -1) & is_real(dst_slot, num_slots, -1))[:, None]
    source_ptr = cache_ptr + cache_offsets(src_slot, head, piece, strides, PAGE_SIZE, PIECE)
    target_ptr = cache_ptr + cache_offsets(dst_slot, head, piece, strides, PAGE_SIZE, PIECE)
    if scratch_ptr is not None:  # each program has a part of its own
        own_ptr = (scratch_ptr + tl.program_id(0).to(tl.int64) * _TILE_BYTES).to(cache_ptr.dtype)
        held_ptr = own_ptr + tl.arange(0, TILE)[:, None] * PIECE + tl.arange(0, PIECE)[None, :]
    tl.store(target_ptr if WRITE else held_ptr, tl.load(source_ptr if READ else held_ptr, mask=real), mask=real)


@triton.jit(do_not_specialize=["pairs", "num_slots"])
def move_kernel(
    src_slots_ptr, dst_slots_ptr, scratch_ptr, cache_ptrs, pairs, num_slots, slots_strides, cache_strides,
    PAGE_SIZE: tl.constexpr, RUN_STARTS: tl.constexpr, HEADS: tl.constexpr, HEAD_PIECES: tl.constexpr,
    PIECE: tl.constexpr, TILE: tl.constexpr, READ: tl.constexpr, WRITE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    program = tl.program_id(0)
    for run in tl.static_range(len(HEADS)):
        tiles = ((pairs.to(tl.int64) * (HEADS[run] * HEAD_PIECES[run]) + (TILE[run] - 1)) // TILE[run]).to(tl.int32)
        programs = tiles * (RUN_STARTS[run + 1] - RUN_STARTS[run])
        if (program >= 0) & (program < programs):
            cache_ptr = _choose(cache_ptrs, RUN_STARTS[run] + program // tiles, RUN_STARTS[run], RUN_STARTS[run + 1])
            strides = (
                cache_strides[5 * run], cache_strides[5 * run + 1], cache_strides[5 * run + 2],
                cache_strides[5 * run + 3], cache_strides[5 * run + 4],
            )  # fmt: skip
            _move_tile(
                program % tiles, cache_ptr, src_slots_ptr, dst_slots_ptr, scratch_ptr, pairs, num_slots, slots_strides,
                strides, PAGE_SIZE, HEADS[run], HEAD_PIECES[run], PIECE[run], TILE[run], READ, WRITE,
            )  # fmt: skip
        program -= programs


def plan_move(
    src_slots: torch.Tensor, dst_slots: torch.Tensor, caches: Sequence[torch.Tensor], paged: bool, disjoint: bool
) -> Launcher:
    runs: dict[Cut, list[int]] = defaultdict(list)  # the operands that are cut in each way
    for operand, cache in enumerate(caches, 2):
        if cache.numel():
            runs[cut_rows(cache, cache, paged, tile_bytes=TILE_BYTES)].append(operand)
    if not runs:
        return lambda operands, addresses: None

    in_runs, device = picker(list(chain(*runs.values()))), src_slots.device
    programs = sum(cut.programs(len(src_slots)) * len(run) for cut, run in runs.items())
    arguments: dict[str, Any] = slot_arguments(caches[0], paged) | {
        "view_as": {"cache_ptrs": tuple(cut.cache_word for cut, run in runs.items() for _ in run)},
        "pairs": len(src_slots),
        "slots_strides": (src_slots.stride(0), dst_slots.stride(0)),
        "cache_strides": tuple(chain(*(cut.cache_strides for cut in runs))),
        "RUN_STARTS": (0, *accumulate(map(len, runs.values()))),
        "HEADS": tuple(cut.heads for cut in runs),
        "HEAD_PIECES": tuple(cut.head_pieces for cut in runs),
        "PIECE": tuple(cut.piece for cut in runs),
        "TILE": tuple(cut.tile for cut in runs),
        "num_warps": pieces.NUM_WARPS,
    }
    steps = [(True, True)] if disjoint else [(True, False), (False, True)]
    launches = [Launch(move_kernel, programs, READ=read, WRITE=write, **arguments) for read, write in steps]

    def move(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        for launch in launches:
            launch(
                (*operands[:2], operands[-1], in_runs(operands)), (*addresses[:2], addresses[-1], in_runs(addresses))
            )

    return with_scratch(move, None if disjoint else programs * TILE_BYTES, torch.uint8, device)
