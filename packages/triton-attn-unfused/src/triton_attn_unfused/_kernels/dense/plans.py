"""The launches and scratch behind `attention`, `attention_with_probs` and `key_mass`."""

from typing import Any

import torch

from ..._attention import attention_op, attention_with_probs_op, key_mass_op
from ..._attention_backward import probabilities_op
from ..._runtime.plan import Launch, Ref, scratch
from ..._runtime.sizes import ceil_div
from ..partials import partial_width
from ..precision import dot_precision
from ..tiles import DENSE_MERGE_SPLITS, key_mass_tile, merge_tile
from ..vectors import heads_group
from .arguments import Config, DenseCall
from .attention import (
    attention_kernel,
    attention_merge_kernel,
    attention_probs_kernel,
    attention_split_kernel,
    probs_from_stats_kernel,
    row_stats_kernel,
)
from .key_mass import key_mass_kernel
from .warp_group_plan import warp_group_launch


def _new_stats(call: DenseCall) -> Ref:
    """Each row's maximum and normaliser."""
    return scratch("stats", 2 * call.batch * call.heads * call.q_len, torch.float32)


def _split_and_merge(call: DenseCall, splits: int, out: torch.Tensor | None, stats: Ref | None) -> list[Launch]:
    rows, width = call.batch * call.heads * call.q_len, partial_width(call.v_dim)
    partials: dict[str, Any] = {
        "partials_ptr": scratch("partials", rows * splits * width, torch.float32),
        "splits": splits,
        "WIDTH": width,
    }
    tile = merge_tile(splits, call.v_dim, DENSE_MERGE_SPLITS)
    merge = Launch(
        attention_merge_kernel,
        rows * tile.per_row,
        sinks=call.problem.sinks,
        unit=call.problem.unit,
        q_len=call.q_len,
        heads=call.heads,
        out=heads_group(out),
        stats_ptr=stats,
        V_DIM=call.v_dim,
        TILE=tile,
        **partials,
    )
    return [call.launch(attention_split_kernel, reads_values=True, **partials), merge]


def _plan_probs(call: DenseCall, out: torch.Tensor | None, probs: torch.Tensor) -> list[Launch]:
    if call.splits is None:
        results: dict[str, Any] = {"out": heads_group(out), "probs_ptr": probs}
        return [call.launch(attention_probs_kernel, reads_values=True, finds_stats_first=True, **results)]
    stats = _new_stats(call)
    write = call.launch(
        probs_from_stats_kernel, reads_values=False, splits=call.splits, stats_ptr=stats, probs_ptr=probs
    )
    return [*_split_and_merge(call, call.splits, out, stats), write]


@attention_op.plan
def plan_attention(out: torch.Tensor, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    if launch := warp_group_launch(call, out):
        return [launch]
    if call.splits is None:
        return [call.launch(attention_kernel, reads_values=True, out=heads_group(out))]
    return _split_and_merge(call, call.splits, out, None)


@attention_with_probs_op.plan
def plan_attention_with_probs(out: torch.Tensor, probs: torch.Tensor, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    return [launch] if (launch := warp_group_launch(call, out, probs)) else _plan_probs(call, out, probs)


@probabilities_op.plan
def plan_probabilities(probs: torch.Tensor, **inputs: Any) -> list[Launch]:
    return _plan_probs(DenseCall(**inputs), None, probs)


@key_mass_op.plan
def plan_key_mass(mass: torch.Tensor, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    stats, tile = _new_stats(call), key_mass_tile(call.q, 0 if call.mask is None else call.mask.element_size())
    if call.splits is None:
        find_stats = [call.launch(row_stats_kernel, reads_values=False, finds_stats_first=True, stats_ptr=stats)]
    else:
        find_stats = _split_and_merge(call, call.splits, None, stats)
    config = Config(
        causal=call.causal,
        group=call.group,
        dim=call.q.shape[3],
        dim_block=call.block,
        rows=tile.rows,
        keys=tile.keys,
        align=call.alignment(writes_probs=False),
        stages=tile.num_stages,
        precision=dot_precision(call.q),
        whole_tiles=True,  # a key past the end is never stored, so it needs no bound
        padding=call.padding,
    )
    add_up = Launch(
        key_mass_kernel,
        call.batch * call.heads * ceil_div(call.k_len, tile.keys),
        problem=call.problem,
        stats_ptr=stats,
        mass_ptr=mass,
        CONFIG=config,
        **tile.compiler_options(),
    )
    return [*find_stats, add_up]
