"""The launches and scratch behind `attention`, `attention_with_probs`, `key_mass` and `row_stats`."""

from typing import Any

import torch

from ..._attention_ops import attention_op, attention_with_probs_op, attention_with_stats_op
from ..._chunked_backward import probabilities_op
from ..._runtime.device_functions import free_width_matrix
from ..._runtime.plan import Launch, Ref, scratch
from ..._runtime.sizes import ceil_div
from ..._summaries import key_mass_op, row_stats_op
from ..partials import partial_width
from ..tiles import merge_tile
from ..vectors import heads_group
from .arguments import DenseCall
from .attention import (
    attention_kernel,
    attention_merge_kernel,
    attention_probs_kernel,
    attention_split_kernel,
    probs_from_stats_kernel,
    softmax_stats_kernel,
)
from .key_mass import key_mass_kernel
from .row_stats import PARTIAL_WIDTH, Results, row_stats_kernel, row_stats_merge_kernel, row_stats_split_kernel
from .tiles import DENSE_MERGE_SPLITS, key_mass_tile
from .warp_group_plan import warp_group_launch


def _new_stats(call: DenseCall) -> Ref:
    """Each row's maximum and normaliser."""
    return scratch("stats", 2 * call.batch * call.heads * call.q_len, torch.float32)


def _split_and_merge(
    call: DenseCall, splits: int, out: torch.Tensor | None, stats: Ref | torch.Tensor | None
) -> list[Launch]:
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
@attention_with_stats_op.plan
def plan_attention(out: torch.Tensor, stats: torch.Tensor | None = None, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    if launch := warp_group_launch(call, out, stats=stats):
        return [launch]
    if call.splits is None:
        return [call.launch(attention_kernel, reads_values=True, out=heads_group(out), stats_ptr=stats)]
    return _split_and_merge(call, call.splits, out, stats)


@attention_with_probs_op.plan
def plan_attention_with_probs(out: torch.Tensor, probs: torch.Tensor, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    return [launch] if (launch := warp_group_launch(call, out, probs)) else _plan_probs(call, out, probs)


@probabilities_op.plan
def plan_probabilities(probs: torch.Tensor, **inputs: Any) -> list[Launch]:
    return _plan_probs(DenseCall(**inputs), None, probs)


@key_mass_op.plan
def plan_key_mass(mass: torch.Tensor, query_weights: torch.Tensor | None, **inputs: Any) -> list[Launch]:
    call = DenseCall(**inputs)
    stats, tile = _new_stats(call), key_mass_tile(call.q, 0 if call.mask is None else call.mask.element_size())
    if call.splits is None:
        find_stats = [call.launch(softmax_stats_kernel, reads_values=False, finds_stats_first=True, stats_ptr=stats)]
    else:
        find_stats = _split_and_merge(call, call.splits, None, stats)
    config = call.config(
        tile,
        dim_block=call.block,
        align=call.alignment(writes_probs=False),
        stages=tile.num_stages,
        whole_tiles=True,  # a key past the end is never stored, so it needs no bound
    )
    add_up = Launch(
        key_mass_kernel,
        call.batch * call.heads * ceil_div(call.k_len, tile.keys),
        problem=call.problem,
        weights=free_width_matrix(query_weights),
        stats_ptr=stats,
        mass_ptr=mass,
        CONFIG=config,
        **tile.compiler_options(),
    )
    return [*find_stats, add_up]


@row_stats_op.plan
def plan_row_stats(lse: torch.Tensor, entropy: torch.Tensor, max_logit: torch.Tensor, **inputs: Any) -> list[Launch]:
    call, results = DenseCall(**inputs), Results(lse, entropy, max_logit)
    if call.splits is None:
        return [call.launch(row_stats_kernel, reads_values=False, results=results)]
    partials: dict[str, Any] = {
        "partials_ptr": scratch("partials", lse.numel() * call.splits * PARTIAL_WIDTH.value, torch.float32),
        "splits": call.splits,
    }
    merge = Launch(
        row_stats_merge_kernel,
        lse.numel(),
        sinks=call.problem.sinks,
        unit=call.problem.unit,
        q_len=call.q_len,
        heads=call.heads,
        results=results,
        MAX_SPLITS=DENSE_MERGE_SPLITS[-1],
        **partials,
    )
    return [call.launch(row_stats_split_kernel, reads_values=False, **partials), merge]
