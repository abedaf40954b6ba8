"""Which kernel attends for requests with few rows, and which for those with many."""

from typing import Any, NamedTuple

import torch

from ..._caches import Stored
from ..._paged import PagedCall
from ..._runtime.checks import INT32_MAX
from ..._runtime.device_fp8 import fp8_format
from ..._runtime.gpu import runs_gluon
from ..._runtime.row_formats import FORMATS, LATENT_DIM
from .. import warp_group_tiles
from ..cache_rows import moves_in_vectors, values_lie_in_keys
from ..cache_tiles import key_and_value_widths
from ..logits import logit_options
from ..mla_tiles import mla_config, suits_mla_kernel
from ..precision import dot_precision
from ..vectors import group_size
from .attention import Config, paged_attention_kernel
from .tiles import FP8_CHUNK, FP8_TILE, fp8_resident, portable_tiling


class Choice(NamedTuple):
    kernel: Any
    config: Any
    options: dict[str, Any]  # of the launch
    resident: int  # programs that a multiprocessor holds
    is_persistent: bool = False  # a program takes one task after another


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
    terms: int  # that q is split into, each with four of its bits
    rows: int = FP8_TILE.rows
    keys: int = FP8_TILE.keys
    stages: int = FP8_TILE.num_stages
    whole_tiles: bool = True


class PagedMlaConfig(NamedTuple):
    causal: bool
    group: int
    v_dim: int
    rows: int
    keys: int
    whole_tiles: bool = True


def group_of(call: PagedCall) -> int:
    return group_size(call.q.shape[1], call.keys.kv_heads)


def portable_choice(call: PagedCall, many_rows: bool) -> Choice:
    q, keys, values = call.q, call.keys, call.values
    v_dim, v_in_k = (0, True) if values is None else (values.dim, values_lie_in_keys(keys, values))
    tile, chunk, resident, read_ahead, _ = portable_tiling(q, keys, values, v_in_k, many_rows)
    widths, v_widths = key_and_value_widths(keys.dim, v_dim, chunk, v_in_k)
    config = Config(
        causal=call.causal,
        group=group_of(call),
        rows=tile.rows,
        keys=tile.keys,
        v_dim=v_dim,
        widths=widths,
        v_widths=v_widths if v_dim else (),
        v_in_k=v_in_k,
        e4m3_format=fp8_format(torch.float8_e4m3fn, q.device),
        read_ahead=read_ahead,
        precision=dot_precision(q, on_tensor_cores=False),
    )
    return Choice(paged_attention_kernel, config, tile.compiler_options(), resident)


def _fp8_choice(call: PagedCall, keys: Stored, values: Stored) -> Choice | None:
    is_v32 = keys.row in (FORMATS["v32"], FORMATS["v32_no_rope"])
    is_scaled = keys.fp8 == values.fp8 and keys.fp8 in (torch.float8_e4m3fn, torch.float8_e5m2)
    is_in_chunks = keys.dim % (FP8_CHUNK // 2) == values.dim % FP8_CHUNK == 0 < min(keys.dim, values.dim)
    if not ((is_v32 or is_scaled) and is_in_chunks and call.q.element_size() == 2):
        return None
    v_in_k = values_lie_in_keys(keys, values)
    if (is_v32 and not v_in_k) or keys.cache.shape[0] * keys.cache.shape[1] > INT32_MAX:
        return None
    from .hopper.fp8 import hopper_paged_fp8_kernel

    codes = LATENT_DIM if is_v32 else keys.dim
    widths, v_widths = key_and_value_widths(codes, values.dim, FP8_CHUNK, v_in_k)
    config = Fp8Config(
        causal=call.causal,
        group=group_of(call),
        v_dim=values.dim,
        widths=widths,
        v_widths=v_widths,
        v_in_k=v_in_k,
        e5m2=keys.fp8 == torch.float8_e5m2,
        scaled_chunks=is_v32,
        rope=keys.dim - codes,
        terms=2 if call.q.dtype == torch.bfloat16 else 3,
    )
    options = {"num_warps": FP8_TILE.num_warps}
    return Choice(hopper_paged_fp8_kernel, config, options, fp8_resident(keys, values, v_in_k))


def _prefill_choice(call: PagedCall, keys: Stored, values: Stored) -> Choice | None:
    is_alike = keys.dim % 16 == values.dim % 16 == 0 and (keys.fp8 is None) == (values.fp8 is None)
    if not (is_alike and warp_group_tiles.suits_warp_groups(call.q, values.dim)):
        return None
    from .hopper.prefill import hopper_paged_prefill_kernel

    config = warp_group_tiles.warp_group_config(keys.dim, values.dim, group_of(call), call.causal)
    return Choice(hopper_paged_prefill_kernel, config, warp_group_tiles.COMPILER_OPTIONS, 1, is_persistent=True)


def _mla_choice(call: PagedCall, keys: Stored, values: Stored) -> Choice | None:
    is_only_scaled = logit_options(keys.dim, call.scale, call.alibi, call.softcap)["scale"] is None
    if not (is_only_scaled and suits_mla_kernel(call.q, keys, values)) or call.requests.unpaged:
        return None
    from .hopper.mla import hopper_paged_mla_kernel

    tile, config = mla_config([keys], group_of(call), warp_group_tiles.GROUP_ROWS)
    own = PagedMlaConfig(call.causal, config.group, values.dim, tile.rows, tile.keys)
    return Choice(hopper_paged_mla_kernel, own, tile.compiler_options() | {"MLA": config}, resident=1)


def choose_kernel(call: PagedCall, many_rows: bool) -> Choice:
    q, keys, values, choice = call.q, call.keys, call.values, None
    if values is not None and runs_gluon(q.device) and moves_in_vectors(q, keys) and moves_in_vectors(q, values):
        if many_rows:
            choice = _prefill_choice(call, keys, values) or _mla_choice(call, keys, values)
        else:
            choice = _fp8_choice(call, keys, values)
    return choice or portable_choice(call, many_rows)
