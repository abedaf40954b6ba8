# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""`cache[dst_slots[pair]] = cache[src_slots[pair]]` in every cache of a list. Importing this needs Triton.

The caches' addresses are kernel arguments, so no table has to be copied to the device or kept alive for a graph.
Caches that are cut alike form a group, and the kernel has a branch for each part of each group's slots.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .device_chunks import CHUNK_BYTES, Chunks, RowStrides, chunks_per_tile, count_tiles, tile_chunks, word_offsets
from .device_functions import indices_group, is_real, load_entry, load_slots, slots_group, wait_for_earlier_kernels
from .device_pages import Pages, pages_with, slot_offsets
from .plan import Launch, scratch

MOVE_TILE_BYTES = 8192  # more than a plain copy's, since each program must also find its cache
_TILE_BYTES = tl.constexpr(MOVE_TILE_BYTES)


class Part(NamedTuple):
    """A row that each slot has. A slot has two where a page keeps its scales apart."""

    pages: Pages
    strides: RowStrides
    chunks: Chunks
    FIRST_WORD: int = 0  # of slot 0's
    GROUP: int = 0  # of the caches that have this part


def split_page_parts(cache: torch.Tensor, page_size: int, data_bytes: int, scale_bytes: int) -> tuple[Part, ...]:
    """For a cache of bytes whose pages hold all their rows of data, and then all their rows of scales."""

    def part(first: int, width: int) -> Part:
        chunk = math.gcd(width, CHUNK_BYTES)
        chunks = Chunks(1, width // chunk, chunk, chunks_per_tile(chunk, MOVE_TILE_BYTES))
        pages = pages_with(cache.shape[0], cache.stride(0), page_size, width)
        return Part(pages, RowStrides(head=0, chunk=chunk, word=1), chunks, first)

    return part(0, data_bytes), part(page_size * data_bytes, scale_bytes)


@triton.jit
def _choose(cache_ptrs, index):
    """`cache_ptrs[index]`. A tuple takes only constant indices; two levels keep the comparisons few."""
    cache_ptr = cache_ptrs[0]
    for block in tl.static_range(0, len(cache_ptrs), 8):
        if index // 8 == block // 8:
            for i in tl.static_range(block, block + 8):
                if i < len(cache_ptrs):
                    cache_ptr = tl.where(index == i, cache_ptrs[i], cache_ptr)
    return cache_ptr


@triton.jit
def _move_tile(tile, cache_ptr, part, src_slots, dst_slots, scratch_ptr, READ: tl.constexpr, WRITE: tl.constexpr):
    pair, head, chunk = tile_chunks(tile, part.chunks)
    src_slot = load_slots(src_slots, pair)
    dst_slot = load_entry(dst_slots, pair, mask=pair < src_slots.length, other=-1)
    real = (is_real(src_slot, part.pages.num_slots) & is_real(dst_slot, part.pages.num_slots))[:, None]
    cache_ptr += part.FIRST_WORD
    source_ptr = cache_ptr + word_offsets(slot_offsets(src_slot, part.pages), head, chunk, part.strides, part.chunks)
    target_ptr = cache_ptr + word_offsets(slot_offsets(dst_slot, part.pages), head, chunk, part.strides, part.chunks)
    if scratch_ptr is not None:  # each program has a place of its own
        own_ptr = (scratch_ptr + tl.program_id(0).to(tl.int64) * _TILE_BYTES).to(cache_ptr.dtype)
        held_ptr = own_ptr + tl.arange(0, part.chunks.PER_TILE)[:, None] * part.chunks.WORDS
        held_ptr += tl.arange(0, part.chunks.WORDS)[None, :]
    tl.store(target_ptr if WRITE else held_ptr, tl.load(source_ptr if READ else held_ptr, mask=real), mask=real)


@triton.jit
def _count_tiles(pairs, chunks):
    total = pairs.to(tl.int64) * (chunks.HEADS * chunks.PER_HEAD)
    return ((total + (chunks.PER_TILE - 1)) // chunks.PER_TILE).to(tl.int32)


@triton.jit
def _move_part(program, cache_ptrs, part, src_slots, dst_slots, scratch_ptr, READ: tl.constexpr, WRITE: tl.constexpr):
    """Move a tile if `program` is among this part's, and return how many those are."""
    tiles = _count_tiles(src_slots.length, part.chunks)
    programs = tiles * len(cache_ptrs)
    if (program >= 0) & (program < programs):
        cache_ptr = _choose(cache_ptrs, program // tiles)
        _move_tile(program % tiles, cache_ptr, part, src_slots, dst_slots, scratch_ptr, READ, WRITE)
    return programs


@triton.jit
def _move(groups, parts, src_slots, dst_slots, scratch_ptr, READ: tl.constexpr, WRITE: tl.constexpr):
    """READ and WRITE say whether the caches are the source and the target. Scratch is whichever they are not."""
    program = tl.program_id(0)
    for i in tl.static_range(len(parts)):  # a run-time branch here would make Triton 3.5 garble the parts' constants
        program -= _move_part(program, groups[parts[i].GROUP], parts[i], src_slots, dst_slots, scratch_ptr, READ, WRITE)


@triton.jit
def move_kernel(groups, parts, src_slots, dst_slots, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _move(groups, parts, src_slots, dst_slots, None, READ=True, WRITE=True)


@triton.jit
def move_to_scratch_kernel(groups, parts, src_slots, dst_slots, scratch_ptr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _move(groups, parts, src_slots, dst_slots, scratch_ptr, READ=True, WRITE=False)


@triton.jit
def move_from_scratch_kernel(groups, parts, src_slots, dst_slots, scratch_ptr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    _move(groups, parts, src_slots, dst_slots, scratch_ptr, READ=False, WRITE=True)


def move_launches(
    src_slots: torch.Tensor, dst_slots: torch.Tensor, caches: Iterable[tuple[Any, tuple[Part, ...]]], disjoint: bool
) -> list[Launch]:
    """Each of `caches` is a pointer to its words, and the parts of its slots."""
    alike: dict[tuple[Any, tuple[Part, ...]], list[Any]] = defaultdict(list)
    for cache_ptr, own_parts in caches:
        alike[cache_ptr.view, own_parts].append(cache_ptr)
    groups = tuple(map(tuple, alike.values()))
    parts = tuple(part._replace(GROUP=i) for i, (_, own_parts) in enumerate(alike) for part in own_parts)
    programs = sum(count_tiles(src_slots.shape[0], part.chunks) * len(groups[part.GROUP]) for part in parts)
    slots = {"src_slots": slots_group(src_slots), "dst_slots": indices_group(dst_slots)}
    if disjoint:
        return [Launch(move_kernel, programs, groups=groups, parts=parts, **slots)]
    moved = scratch("moved", programs * MOVE_TILE_BYTES, torch.uint8)
    kernels = move_to_scratch_kernel, move_from_scratch_kernel
    return [Launch(kernel, programs, groups=groups, parts=parts, scratch_ptr=moved, **slots) for kernel in kernels]
