"""The launches and scratch behind sparse attention, its backward pass and FlashMLA's drop-ins."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..._checks import scale_or_default
from ..._flash_mla import check_mla_sources, flash_mla_op
from ..._runtime.device_fp8 import fp8_format
from ..._runtime.device_functions import indices_group, matrix, vector
from ..._runtime.plan import Fill, Launch, Step, pointer, scratch
from ..._runtime.sizes import ceil_div, maximum
from ..._sparse_ops import sparse_attention_op, sparse_attention_with_probs_op, sparse_gradients_op
from ..._sparse_sources import Source, check_sources
from ..cache_rows import row_cache, values_lie_in_keys
from ..cache_tiles import Tiling, key_and_value_widths, tiling_for
from ..mla_tiles import MlaConfig, mla_config, suits_mla_kernel
from ..online_softmax import LseOutputs
from ..partials import partial_width
from ..precision import dot_precision
from ..tiles import LARGE_BATCH, merge_tile
from ..vectors import group_size, query_heads
from .attention import (
    Config,
    Problem,
    SourceGroup,
    Sources,
    sparse_attention_kernel,
    sparse_split_kernel,
    sparse_split_probs_kernel,
)
from .backward import BackwardConfig, CacheGradients, sparse_gradients_kernel
from .merge import Partials, sparse_merge_kernel, sparse_merge_probs_kernel
from .slots import Selection
from .tiles import MERGE_SPLITS, backward_tile, hopper_heads, hopper_programs, split_size


def _values_lie_in_keys(source: Source) -> bool:
    return values_lie_in_keys(source.keys, source.values)


def _source_group(source: Source, start: int) -> SourceGroup:
    slots = source.slots
    selection = Selection(
        ptr=slots,
        row_stride=slots.stride(0),
        head_stride=slots.stride(1) if slots.ndim == 3 and source.keys.kv_heads > 1 else None,
        column_stride=slots.stride(-1),
        k=slots.shape[-1],
        start=start,
        counts=indices_group(source.counts),
        queries_per_count=source.queries_per_count,
    )
    return SourceGroup(row_cache(source.keys), row_cache(source.values), selection, _values_lie_in_keys(source))


def _problem(
    q: torch.Tensor, groups: list[SourceGroup], scale: float | None, sinks: torch.Tensor | None, kv_heads: int,
    splits: int, split_keys: int,
) -> Problem:  # fmt: skip
    return Problem(
        q=query_heads(q),
        sources=Sources(groups[0], groups[1] if len(groups) > 1 else None, len(groups)),
        sinks=vector(sinks),
        scale=scale_or_default(scale, q.shape[2]),
        k=sum(group.slots.k for group in groups),
        kv_heads=kv_heads,
        splits=splits,
        split_keys=split_keys,
    )


def _portable_config(q: torch.Tensor, sources: tuple[Source, ...], tiling: Tiling, group: int) -> Config:
    v_dim = sources[0].values.dim
    widths, v_widths = key_and_value_widths(q.shape[2], v_dim, tiling.chunk, any(map(_values_lie_in_keys, sources)))
    return Config(
        group=group,
        rows=tiling.tile.rows,
        keys=tiling.tile.keys,
        v_dim=v_dim,
        widths=widths,
        v_widths=v_widths,
        e4m3_format=fp8_format(torch.float8_e4m3fn, q.device),
        read_ahead=tiling.read_ahead,
        prefetch=tiling.prefetch and all(source.keys.cache.numel() > 0 for source in sources),
        precision=dot_precision(q, on_tensor_cores=False),
    )


def _for_hopper(kernel: Any) -> Any:
    from .hopper import attention

    return {
        sparse_attention_kernel.fn: attention.hopper_sparse_attention_kernel,
        sparse_split_kernel.fn: attention.hopper_sparse_split_kernel,
        sparse_split_probs_kernel.fn: attention.hopper_sparse_split_probs_kernel,
    }[kernel.fn]


@dataclass
class SparseCall:
    """A call's arguments, and the choices that hold for all its launches."""

    q: torch.Tensor
    sources: tuple[Source, ...]
    scale: float | None
    sinks: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor
    lse_outputs: LseOutputs | None = None

    def __post_init__(self) -> None:
        q, sources, (queries, heads, _) = self.q, self.sources, self.q.shape
        kv_heads, tiled_for = sources[0].keys.kv_heads, LARGE_BATCH if self.batch_invariant else queries
        group = group_size(heads, kv_heads)
        self.on_hopper = (
            all(suits_mla_kernel(q, each.keys, each.values) for each in sources) and self.out.stride(2) == 1
        )
        self.config: Config | MlaConfig
        if self.on_hopper:
            keeps_largest = self.lse_outputs is not None and self.lse_outputs.max_logits_ptr is not None
            caches, tile_heads = [source.keys for source in sources], hopper_heads(tiled_for, kv_heads, group)
            (self.tile, self.config), resident = mla_config(caches, group, tile_heads, keeps_largest), 1
        else:
            stored = [each for source in sources for each in (source.keys, source.values)]
            tiling = tiling_for(q, stored, tiled_for, group, _values_lie_in_keys(sources[0]))
            self.tile, resident = tiling.tile, tiling.resident
            self.config = _portable_config(q, sources, tiling, group)

        groups, run = [], 0
        for source in sources:
            groups.append(_source_group(source, run))
            run += ceil_div(source.slots.shape[-1], self.tile.keys) * self.tile.keys
        self.tasks = queries * kv_heads * ceil_div(group, self.tile.rows)  # in each split
        split_keys = split_size(LARGE_BATCH if self.batch_invariant else self.tasks, run, self.tile, resident, q.device)
        self.problem = _problem(
            q, groups, self.scale, self.sinks, kv_heads, maximum(ceil_div(run, split_keys), 1), split_keys
        )
        self.output = query_heads(self.out)

    def attend(self, kernel: Any, **arguments: Any) -> Launch:
        """Launch a kernel of `attention.py`, or its namesake for Hopper."""
        programs = self.tasks * self.problem.splits
        if self.on_hopper:
            kernel, arguments = _for_hopper(kernel), arguments | {"tasks": programs}
            programs = hopper_programs(programs, self.q.device)
        options = self.tile.compiler_options()
        return Launch(kernel, programs, problem=self.problem, CONFIG=self.config, **arguments, **options)

    def new_partials(self, extra_floats: int) -> Partials:
        (queries, heads, v_dim), splits = self.out.shape, self.problem.splits
        width = partial_width(v_dim, extra_floats)
        return Partials(
            scratch("partials", queries * heads * splits * width, torch.float32), heads, splits, width, v_dim
        )

    def merge(self, kernel: Any, partials: Partials, **arguments: Any) -> Launch:
        (queries, heads, v_dim), sinks = self.out.shape, self.problem.sinks
        tile = merge_tile(partials.splits, v_dim, MERGE_SPLITS)
        programs = queries * heads * tile.per_row
        return Launch(kernel, programs, partials=partials, sinks=sinks, out=self.output, TILE=tile, **arguments)

    def launches(self) -> list[Launch]:
        """Those that give the output and the log-sum-exp."""
        if self.problem.splits == 1:
            return [self.attend(sparse_attention_kernel, out=self.output, lse_outputs=self.lse_outputs)]
        partials = self.new_partials(extra_floats=1)
        return [
            self.attend(sparse_split_kernel, partials_ptr=partials.ptr, width=partials.width),
            self.merge(sparse_merge_kernel, partials, lse_outputs=self.lse_outputs),
        ]


@sparse_attention_op.plan
def plan_sparse_attention(
    q: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
    out: torch.Tensor,
    lse: torch.Tensor,
    **source_arguments: Any,
) -> list[Launch]:
    sources, lse_outputs = check_sources(q, **source_arguments), LseOutputs(lse, None, math.log(2))
    return SparseCall(q, sources, scale, sinks, batch_invariant, out, lse_outputs).launches()


@flash_mla_op.plan
def plan_flash_mla(
    q: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
    base_2: bool,
    out: torch.Tensor,
    max_logits: torch.Tensor,
    lse: torch.Tensor,
    **source_arguments: Any,
) -> list[Launch]:
    sources = check_mla_sources(q, **source_arguments)
    lse_outputs = LseOutputs(lse, max_logits, 1.0 if base_2 else math.log(2))
    return SparseCall(q, sources, scale, sinks, batch_invariant, out, lse_outputs).launches()


@sparse_attention_with_probs_op.plan
def plan_sparse_attention_with_probs(
    q: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
    out: torch.Tensor,
    probs: torch.Tensor,
    **source_arguments: Any,
) -> list[Launch]:
    call = SparseCall(q, check_sources(q, **source_arguments), scale, sinks, batch_invariant, out)
    split_keys, keys = call.problem.split_keys, call.tile.keys
    partials = call.new_partials(extra_floats=split_keys // keys)
    columns = {"k": probs.shape[2], "main_k": call.sources[0].slots.shape[-1], "split_keys": split_keys}
    return [
        call.attend(sparse_split_probs_kernel, partials_ptr=partials.ptr, width=partials.width, probs_ptr=probs),
        call.merge(sparse_merge_probs_kernel, partials, probs_ptr=probs, KEYS=keys, **columns),
    ]


@sparse_gradients_op.plan
def plan_sparse_gradients(
    out_grad: torch.Tensor, lse_grad: torch.Tensor, output: torch.Tensor, lse: torch.Tensor, for_k: bool, for_v: bool,
    for_extra: bool, q: torch.Tensor, scale: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    q_grad: torch.Tensor, k_grad: torch.Tensor, v_grad: torch.Tensor, extra_grad: torch.Tensor,
    sink_terms: torch.Tensor, **source_arguments: Any,
) -> list[Step]:  # fmt: skip
    sources, (queries, heads, dim) = check_sources(q, **source_arguments), q.shape
    kv_heads, group = sources[0].keys.kv_heads, group_size(heads, sources[0].keys.kv_heads)
    tile, chunk = backward_tile(q, out_grad, [each for source in sources for each in source[:2]], group)
    launch = Launch(
        sparse_gradients_kernel,
        queries * kv_heads * ceil_div(group, tile.rows),
        problem=_problem(q, [_source_group(source, 0) for source in sources], scale, sinks, kv_heads, 1, 0),
        out=query_heads(output),
        out_grad=query_heads(out_grad),
        lse=matrix(lse),
        lse_grad=matrix(lse_grad),
        q_grad_ptr=q_grad,
        cache_grads=(
            CacheGradients(k_grad if for_k else None, v_grad if for_v else None, False),
            CacheGradients(extra_grad if for_extra else None, None, True),
        ),
        sink_terms_ptr=sink_terms,
        CONFIG=BackwardConfig(
            group=group,
            rows=tile.rows,
            keys=tile.keys,
            dim=dim,
            v_dim=output.shape[2],
            chunk=chunk,
            e4m3_format=fp8_format(torch.float8_e4m3fn, q.device),
            precision=dot_precision(q, on_tensor_cores=False),
        ),
        **tile.compiler_options(),
    )
    return [*(Fill(pointer(each), 0) for each in (q_grad, k_grad, v_grad, extra_grad)), launch]
