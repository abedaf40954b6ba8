"""Paged attention's kernels, tiles and splits. Hopper's were measured; the others are the largest that fit."""

from typing import Any, NamedTuple

import torch

from ..._paged import PagedCall
from ..._runtime.device_fp8 import fp8_format
from ..._runtime.gpu import MIN_DOT, runs_gluon, shared_memory
from ..._runtime.row_formats import FORMATS, LATENT_DIM
from ..._runtime.sizes import ceil_div
from ..cache_rows import moves_in_vectors, values_lie_in_keys
from ..cache_tiles import Tiling, key_and_value_widths, tiling_for
from ..precision import dot_precision
from ..tiles import LARGE_BATCH, Tile, dim_block, is_hopper, swizzled_alike
from ..warp_group_tiles import suits_warp_groups, warp_group_config
from . import merge
from .attention import Config, paged_attention_kernel

FEW_ROWS = MIN_DOT
FEW = None
FP8: dict = {}
USE_FP8 = True
MIN_SPLIT_KEYS, MANY_ROWS_MIN_SPLIT_KEYS = 128, 512
SCHEDULE_TASKS, SCHEDULE_REQUESTS = 32, 128
NARROW_TILE, NARROW_DIM = Tile(64, 64, 4, 2), 128
MERGE_ELEMENTS = 4096
MERGE = None
SCHEDULE_WARPS, MERGE_WARPS, TASK_KEYS, WAVE = 4, 4, 0, 1


class Choice(NamedTuple):
    """A kernel for one schedule."""

    kernel: Any
    config: Any
    options: dict[str, Any]
    resident: int  # programs that a multiprocessor holds
    takes_turns: bool = False  # a program can take several tasks


class Fp8Config(NamedTuple):
    causal: bool
    group: int
    v_dim: int
    widths: tuple[int, ...]  # of the chunks of a key's codes
    v_widths: tuple[int, ...]
    v_in_k: bool
    e5m2: bool
    scaled_chunks: bool  # each has a scale of its own, as in "v32"
    rope: int
    keys: int
    stages: int
    early: int
    terms: int  # that q is split into
    rows: int = FEW_ROWS
    whole_tiles: bool = True


def _v_in_k(call: PagedCall) -> bool:
    return call.values is None or values_lie_in_keys(call.keys, call.values)


def portable_config(call: PagedCall, group: int, tiling: Tiling) -> Config:
    q, v_dim = call.q, 0 if call.values is None else call.values.dim
    widths, v_widths = key_and_value_widths(q.shape[2], v_dim, tiling.chunk, _v_in_k(call))
    return Config(
        causal=call.causal,
        group=group,
        rows=tiling.tile.rows,
        keys=tiling.tile.keys,
        v_dim=v_dim,
        widths=widths,
        v_widths=v_widths if v_dim else (),
        v_in_k=_v_in_k(call),
        e4m3=fp8_format(torch.float8_e4m3fn, q.device),
        read_ahead=tiling.read_ahead,
        two_warp_groups=tiling.tile.rows == 64 and tiling.tile.num_warps == 8,
        precision=dot_precision(q, on_tensor_cores=False),
    )


def portable_tiling(call: PagedCall, many_rows: bool) -> Tiling:
    q, stored = call.q, [call.keys, call.values or call.keys._replace(dim=0)]
    if many_rows and q.element_size() == 2 and max(each.dim for each in stored) <= NARROW_DIM:
        read = [each for each in stored if each.dim]
        is_plain = all(each.scale is None for each in read)
        blocks = [dim_block(each.dim, NARROW_DIM) for each in read]
        if not is_hopper(q.device) or (is_plain and swizzled_alike([q, *(each.cache for each in read)], blocks)):
            return Tiling(NARROW_TILE, NARROW_DIM, resident=2)
    if FEW and not many_rows:
        return FEW
    return tiling_for(q, stored, LARGE_BATCH, 64 if many_rows else FEW_ROWS, _v_in_k(call))


def _fp8_choice(call: PagedCall, values: Any, group: int) -> Choice | None:
    q, keys = call.q, call.keys
    is_v32 = keys.row in (FORMATS["v32"], FORMATS["v32_no_rope"])
    is_scaled = keys.fp8 == values.fp8 and keys.fp8 in (torch.float8_e4m3fn, torch.float8_e5m2)
    fits = keys.dim % 64 == values.dim % 128 == 0 and q.element_size() == 2 and min(keys.dim, values.dim) > 0
    if not (USE_FP8 and (is_v32 or is_scaled) and fits and keys.cache.shape[0] * keys.cache.shape[1] < 2**31):
        return None
    from .hopper_fp8 import hopper_paged_fp8_kernel

    codes = LATENT_DIM if is_v32 else keys.dim
    widths, v_widths = key_and_value_widths(codes, values.dim, 128, _v_in_k(call))
    is_wide = values.dim > 128
    warps, tile_keys, stages = FP8.get("tile", (4, 64, 2) if is_wide else (4, 64, 3))
    needed = stages * tile_keys * (keys.cache.shape[-1] + (0 if _v_in_k(call) else values.dim)) + 32 * keys.dim + 2048
    config = Fp8Config(
        causal=call.causal,
        group=group,
        v_dim=values.dim,
        widths=widths,
        v_widths=v_widths,
        v_in_k=_v_in_k(call),
        e5m2=keys.fp8 == torch.float8_e5m2,
        scaled_chunks=is_v32,
        rope=keys.dim - codes,
        keys=tile_keys,
        stages=stages,
        early=FP8.get("early", min(len(v_widths), 2)),
        terms=2 if q.dtype == torch.bfloat16 else 3,
    )
    if needed > shared_memory(q.device):
        return None
    return Choice(hopper_paged_fp8_kernel, config, {"num_warps": warps}, FP8.get("resident", min(shared_memory(q.device) // needed, 2 if is_wide else 4)))


def _hopper_choice(call: PagedCall, group: int, many_rows: bool) -> Choice | None:
    q, keys, values = call.q, call.keys, call.values
    if values is None or not (runs_gluon(q.device) and moves_in_vectors(q, keys) and moves_in_vectors(q, values)):
        return None
    if not many_rows:
        return _fp8_choice(call, values, group)
    is_whole = keys.dim % 16 == values.dim % 16 == 0 and (keys.fp8 is None) == (values.fp8 is None)
    if not (suits_warp_groups(q, values.dim) and is_whole):
        return None
    from .hopper_prefill import hopper_paged_prefill_kernel

    config = warp_group_config(keys.dim, values.dim, group, call.causal)
    return Choice(hopper_paged_prefill_kernel, config, config.compiler_options(), resident=1, takes_turns=True)


def choose_kernel(call: PagedCall, group: int, many_rows: bool) -> Choice:
    if choice := _hopper_choice(call, group, many_rows):
        return choice
    tiling = portable_tiling(call, many_rows)
    config = portable_config(call, group, tiling)
    return Choice(paged_attention_kernel, config, tiling.tile.compiler_options(), tiling.resident)


def merge_config(group: int, v_dim: int, rows: int, many_splits: bool) -> merge.Config:
    """`rows` is the most that a tile has."""
    splits, height, columns = MERGE or ((64, 1, 64) if many_splits else (2, 16, 128) if rows > FEW_ROWS else (8, 1, 512) if v_dim > 256 else (8, 4, 128))
    columns = dim_block(v_dim, columns)
    return merge.Config(group, v_dim, splits, height, columns, ceil_div(rows, height), max(ceil_div(v_dim, columns), 1))
