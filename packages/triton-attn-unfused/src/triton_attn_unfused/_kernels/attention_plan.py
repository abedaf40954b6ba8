"""The launches and scratch behind `attention`, `attention_with_probs` and `key_mass`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .._checks import scale_or_default
from .._runtime.launch import MIN_DOT, Launch, ceil_div, strides_of
from .._runtime.plans import addresses_of
from .attention import attention_kernel, merge_kernel
from .attention_tiles import MERGE_SPLITS, choose_tile, count_splits, keeps_queries_in_registers, vector_blocks
from .key_mass import key_mass_kernel
from .shares import merge_tile, share_width
from .tiles import Tile, exact_precision, follow_matmul_precision, group_size, key_run, matrix_arguments, row_alignment

Launcher = Callable[..., None]


def _launch(kernel: Any, programs: int, q: torch.Tensor, arguments: dict[str, Any]) -> Launcher:
    return follow_matmul_precision(
        q.dtype, exact_precision(q.device), lambda precision: Launch(kernel, programs, PRECISION=precision, **arguments)
    )


def _run(launch: Launcher, *operands: Any) -> None:
    launch(operands, addresses_of(operands))


def _logit_arguments(
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    alibi: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    offset: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    """What any kernel needs to compute logits. `offset` is the position of the first query."""
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    group, scale = group_size(heads, kv_heads), scale_or_default(scale, dim)
    only_scaled = alibi is None and softcap is None and (mask is None or mask.dtype == torch.bool)
    as_unit = only_scaled and 1e-30 < scale < 1e30
    arguments = matrix_arguments((batch, heads, q_len, k_len), mask=mask)
    if mask is None:  # or there would be a kernel for each alignment, to no purpose
        arguments["ALIGN"] = 1
    return arguments | {
        "scale": None if as_unit else scale,
        "unit": scale if as_unit else 1.0,
        "softcap": None if softcap is None else float(softcap),
        "window": None if window is None else min(window, k_len),
        "offset": k_len - q_len if offset is None else offset,
        "q_len": q_len,
        "k_len": k_len,
        "kv_heads": kv_heads,
        "q_strides": q.stride(),
        "k_strides": k.stride(),
        "alibi_stride": strides_of(alibi, 1)[0],
        "CAUSAL": causal,
        "GROUP": group,
        "DIM": dim,
        "DIM_BLOCK": vector_blocks(q, 0)[0],
    }


def _pass_arguments(
    inputs: dict[str, Any], out: torch.Tensor | None, probs: torch.Tensor | None
) -> tuple[int, dict[str, Any]]:
    """The tiles of rows, and the attention kernel's arguments."""
    q, mask, logits = inputs["q"], inputs["mask"], _logit_arguments(**inputs)
    (batch, q_len, _, _), k_len, kv_heads = q.shape, logits["k_len"], logits["kv_heads"]
    v_dim, rows = 0 if out is None else out.shape[3], q_len * logits["GROUP"]
    v_block, boolean = vector_blocks(q, v_dim)[1], mask is not None and mask.dtype == torch.bool

    def tile_and_splits(mask_bytes: int) -> tuple[Tile, int]:
        tile = choose_tile(q, kv_heads, v_dim, mask_bytes, probs is not None and mask is None and not logits["CAUSAL"])
        programs = batch * kv_heads * ceil_div(rows, tile.rows) * max(ceil_div(v_dim, v_block), 1)
        return tile, count_splits(programs, min(k_len, (logits["window"] or k_len) + q_len), q.device)

    one_row = logits["mask_head_stride"] == logits["mask_query_stride"] == 0
    padding = boolean and one_row and rows > MIN_DOT and tile_and_splits(0)[1] == 1
    mask_bytes = 0 if mask is None or padding else mask.element_size()
    tile, splits = tile_and_splits(mask_bytes)
    if probs is not None and mask is None:
        logits["ALIGN"] = row_alignment(k_len)
    return batch * kv_heads * ceil_div(rows, tile.rows), logits | tile.arguments() | {
        "splits": splits if splits > 1 else None,
        "v_strides": strides_of(inputs.get("v"), 4),
        "sinks_stride": strides_of(inputs["sinks"], 1)[0],
        "out_strides": strides_of(out, 4),
        "PADDING": padding,
        "WHOLE_TILES": k_len > 0 and k_len % tile.keys == 0 and tile.rows > MIN_DOT and splits == 1,
        "V_DIM": v_dim,
        "V_BLOCK": v_block,
        "WIDTH": share_width(v_dim),
        "MASK_RUN": key_run(tile, q, logits["ALIGN"], 8 if mask_bytes == 1 else 2),
        "PROBS_RUN": key_run(tile, q, logits["ALIGN"], 2 if probs is None else 16 // probs.element_size()),
        "MASK_STAGES": tile.num_stages if mask_bytes else None,
        "Q_IN_REGISTERS": keeps_queries_in_registers(q, tile, mask_bytes),
    }


def _plan_passes(
    inputs: dict[str, Any], out: torch.Tensor | None = None, probs: torch.Tensor | None = None, stats: bool = False
) -> Launcher:
    """Launches that take q, k, v, mask, alibi, sinks and `out`, then `probs` and the stats if they are wanted."""
    q, (row_tiles, arguments) = inputs["q"], _pass_arguments(inputs, out, probs)
    (batch, q_len, heads, _), splits, v_dim = q.shape, arguments["splits"], arguments["V_DIM"]
    programs = row_tiles * max(ceil_div(v_dim, arguments["V_BLOCK"]), 1)
    if splits is None:
        unused = ["probs_ptr", "stats_ptr", "shares_ptr"][2 if stats else probs is not None :]
        return _launch(attention_kernel, programs, q, arguments | dict.fromkeys(unused))

    rows = batch * heads * q_len
    attend = _launch(attention_kernel, programs * splits, q, _pass_arguments(inputs, out, None)[1])
    per_row, merge_shape = merge_tile(splits, v_dim, MERGE_SPLITS)
    common = {name: arguments[name] for name in merge_kernel.arg_names if name in arguments}
    merge = Launch(merge_kernel, rows * per_row, heads=heads, **common | merge_shape)
    write_probs = _launch(attention_kernel, row_tiles * splits, q, arguments | {"V_DIM": 0})
    allocate = partial(torch.empty, dtype=torch.float32, device=q.device)

    def attend_and_merge(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        q, k, _, mask, alibi, sinks, out, probs, stats = (*operands, None, None)[:9]
        shares = allocate(rows * splits * arguments["WIDTH"])
        stats = stats if probs is None else allocate(2 * rows)
        attend((*operands[:6], None, None, None, shares), (*addresses[:6], None, None, None, shares.data_ptr()))
        _run(merge, shares, sinks, out, stats)
        if probs is not None:
            _run(write_probs, q, k, None, mask, alibi, sinks, None, probs, stats, None)

    return attend_and_merge


def plan_attention(out: torch.Tensor, **inputs: Any) -> Launcher:
    return _plan_passes(inputs, out)


def plan_attention_with_probs(out: Sequence[torch.Tensor], **inputs: Any) -> Launcher:
    return _plan_passes(inputs, out[0], out[1])


def plan_probabilities(out: torch.Tensor, **inputs: Any) -> Launcher:
    passes = _plan_passes(inputs, probs=out)
    return lambda operands, _: _run(passes, *operands[:2], None, *operands[2:5], None, operands[5])


def plan_key_mass(out: torch.Tensor, **inputs: Any) -> Launcher:
    q, mask, logits = inputs["q"], inputs["mask"], _logit_arguments(**inputs)
    (batch, q_len, heads, _), find_stats = q.shape, _plan_passes(inputs, stats=True)
    tile = choose_tile(q, heads, 0, 0 if mask is None else mask.element_size())
    arguments = logits | tile.arguments() | {"MASK_STAGES": tile.num_stages}
    add_up = _launch(key_mass_kernel, batch * heads * ceil_div(out.shape[2], tile.keys), q, arguments)
    allocate = partial(torch.empty, 2 * batch * heads * q_len, dtype=torch.float32, device=q.device)

    def find_stats_and_add_up(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        (q, k, mask, alibi, sinks, mass), stats = operands, allocate()
        _run(find_stats, q, k, None, mask, alibi, sinks, None, None, stats)
        _run(add_up, q, k, mask, alibi, stats, mass)

    return find_stats_and_add_up
