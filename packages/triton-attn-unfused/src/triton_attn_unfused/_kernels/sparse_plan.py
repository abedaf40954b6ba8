"""Tiles, shares and scratch for the sparse attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from .._checks import scale_or_default
from .._runtime import mla_row
from .._runtime.device_fp8 import fp8_format
from .._runtime.launch import MIN_DOT, Launch, ceil_div, cuda_arch, multiprocessors, shared_memory, strides_of
from .._runtime.memory import Launcher, with_scratch
from .shares import merge_tile, share_width
from .sparse import sparse_attention_kernel
from .sparse_merge import sparse_merge_kernel
from .tiles import Tile, dim_block, follow_matmul_precision, group_size, swizzled_alike

# Many heads on one key head are bound by arithmetic, and get Hopper's 64-row instructions.
MANY_HEADS_TILE, MANY_HEADS_PIECE = Tile(64, 64, 8, 2), 512
TILES, PIECE = (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2), Tile(16, 16, 4, 2), Tile(16, 16, 4, 1)), 64
FP8_TILES = (Tile(16, 32, 4, 1), Tile(16, 16, 4, 1))
FEW_PROGRAMS = 32  # of 16 rows each; taller tiles would leave too few to fill the GPU
MAX_RESIDENT = 4  # programs on a multiprocessor, which registers limit if shared memory does not
MERGE_SPLITS = (4, 16, 64)


def _piece_widths(dim: int, widest: int) -> tuple[int, ...]:
    """Powers of two that cover a vector. All but the last are `widest`."""
    return tuple(dim_block(dim - first, widest) for first in range(0, max(dim, 1), widest))


def _choose_tile(
    q: torch.Tensor, kv_heads: int, v_dim: int, v_in_k: bool, fp8: bool, caches: Sequence[torch.Tensor]
) -> tuple[Tile, int, int]:
    """A tile, the widest piece of a vector, and how many programs a multiprocessor then holds."""
    (queries, heads, dim), size, room = q.shape, q.element_size(), shared_memory(q.device)
    group = group_size(heads, kv_heads)

    def bytes_needed(tile: Tile, piece: int, buffers: int) -> int:
        key, value = sum(_piece_widths(dim, piece)), 0 if v_in_k else sum(_piece_widths(v_dim, piece))
        return (tile.rows * (key + tile.keys) + buffers * tile.keys * (key + value)) * size + 1024

    programs = queries * kv_heads * ceil_div(group, MIN_DOT)
    taller = programs > FEW_PROGRAMS and size == 2
    tile, piece = MANY_HEADS_TILE, mla_row.GROUP_DIM if fp8 else MANY_HEADS_PIECE
    if taller and group > 32 and cuda_arch(q.device) == 90 and bytes_needed(tile, piece, tile.num_stages) <= room:
        if swizzled_alike((q, *caches), _piece_widths(dim, piece) + _piece_widths(v_dim, piece)):
            return tile, piece, 1

    rows, piece = 32 if taller and group > 16 and not fp8 else 16, mla_row.GROUP_DIM if fp8 else PIECE
    # With work enough, two programs that take turns to wait for rows beat one that reads further ahead.
    limit = room // 2 if 2 * queries * kv_heads * ceil_div(group, rows) > multiprocessors(q.device) else room
    for tile in FP8_TILES if fp8 else TILES if size == 2 else TILES[-2:]:
        needed = bytes_needed(tile._replace(rows=rows), piece, max(tile.num_stages - 1, 1))
        if needed <= limit:
            return tile._replace(rows=rows), piece, min(room // needed, 2 if fp8 else MAX_RESIDENT)
    return tile, piece, 1


def plan_sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float | None,
    out: Sequence[torch.Tensor],
) -> Launcher:
    (queries, heads, dim), k, v_dim, device = q.shape, slots.shape[1], out[0].shape[2], q.device
    fp8, probs = k_cache.dtype in mla_row.CACHE_DTYPES, out[1].ndim == 3
    kv_heads = 1 if fp8 else k_cache.shape[1]
    k_strides, v_strides = ((each.stride(0), 0, 1) if fp8 else each.stride() for each in (k_cache, v_cache))
    group = group_size(heads, kv_heads)
    row_bytes = k_cache.shape[-1] * k_cache.element_size() if len(k_cache) and k_strides[2] == 1 else 0

    def plan(v_in_k: bool) -> Launcher:
        tile, piece, resident = _choose_tile(q, kv_heads, v_dim, v_in_k, fp8, (k_cache, v_cache))
        widths, v_widths = _piece_widths(dim, piece), _piece_widths(v_dim, piece)
        programs = queries * kv_heads * ceil_div(group, tile.rows)
        most_splits = min(max(resident * multiprocessors(device) // max(programs, 1), 1), MERGE_SPLITS[-1])
        share = max(ceil_div(k, most_splits * tile.keys), 1) * tile.keys
        splits = max(ceil_div(k, share), 1)
        width = share_width(v_dim, probs * share // tile.keys)
        common: dict[str, Any] = {"k": k, "splits": splits, "share": share, "width": width}
        common |= {"out_strides": out[0].stride(), "V_DIM": v_dim, "PROBS": probs, "KEYS": tile.keys}
        attend = follow_matmul_precision(
            q.dtype,
            "ieee",
            lambda precision: Launch(
                sparse_attention_kernel,
                programs * splits,
                view_as={"k_ptr": tl.uint8, "v_ptr": tl.uint8} if fp8 else None,
                scale=scale_or_default(scale, dim),
                num_slots=len(k_cache),
                kv_heads=kv_heads,
                q_strides=q.stride(),
                k_strides=k_strides[1:],
                v_strides=v_strides[1:],
                slots_row_stride=slots.stride(0),
                slots_stride=slots.stride(1),
                sinks_stride=strides_of(sinks, 1)[0],
                # As constants, they make a row's address one instruction instead of seven.
                K_SLOT_STRIDE=k_strides[0],
                V_SLOT_STRIDE=v_strides[0],
                GROUP=group,
                DIM=dim,
                WIDTHS=widths,
                V_WIDTHS=widths[: len(v_widths)] if v_in_k else v_widths,
                V_IN_K=v_in_k,
                FORMAT=fp8_format(torch.float8_e4m3fn, device) if fp8 else None,
                READ_AHEAD=tile in FP8_TILES and fp8,
                PRECISION=precision,
                PREFETCH_BYTES=row_bytes if tile == MANY_HEADS_TILE else 0,
                **tile.arguments() | common,
            ),
        )
        if splits == 1 and not probs:
            return with_scratch(attend, None, torch.float32, device)
        per_row, merge_shape = merge_tile(splits, v_dim, MERGE_SPLITS)
        merge = Launch(sparse_merge_kernel, queries * heads * per_row, heads=heads, **merge_shape | common)

        def attend_and_merge(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
            attend(operands, addresses)
            merge(operands[-3:], addresses[-3:])

        return with_scratch(attend_and_merge, queries * heads * splits * width, torch.float32, device)

    apart = plan(False)
    if k_strides != v_strides or v_dim > dim:
        return apart
    # A remembered plan says nothing of where its inputs start, so each call looks.
    together = plan(True)
    return lambda operands, addresses: (together if addresses[1] == addresses[2] else apart)(operands, addresses)
