"""The launches and scratch behind `sparse_attention`, `sparse_attention_with_probs` and FlashMLA's drop-ins."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from ..._checks import scale_or_default
from ..._flash_mla import check_mla_sources, flash_mla_op
from ..._runtime.device_fp8 import fp8_format
from ..._runtime.device_functions import indices_group, vector
from ..._runtime.device_pages import pages_of
from ..._runtime.device_row_formats import formatted_pages
from ..._runtime.device_scales import scaling_of
from ..._runtime.gpu import is_seen_aligned, runs_gluon
from ..._runtime.plan import Launch, pointer, scratch
from ..._runtime.row_formats import LATENT_DIM, ROPE_DIM
from ..._runtime.sizes import ceil_div, maximum
from ..._sparse import sparse_attention_op, sparse_attention_with_probs_op
from ..._sparse_sources import Source, Stored, check_sources
from ..partials import partial_width
from ..precision import dot_precision
from ..tiles import merge_tile
from ..vectors import group_size
from .attention import (
    Config,
    Problem,
    SourceGroup,
    Sources,
    sparse_attention_kernel,
    sparse_split_kernel,
    sparse_split_probs_kernel,
)
from .merge import Partials, QueryHeads, sparse_merge_kernel, sparse_merge_probs_kernel
from .rows import RowCache
from .slots import Selection
from .statistics import Statistics
from .tiles import (
    LARGE_BATCH,
    MERGE_SPLITS,
    HopperConfig,
    Tiling,
    chunk_widths,
    hopper_config,
    hopper_programs,
    split_size,
    tiling_for,
)


def _row_cache(stored: Stored) -> RowCache:
    cache, paged, row = stored.cache, stored.paged, stored.row
    if row is not None:
        return RowCache(pointer(cache, tl.uint8), 0, 1, formatted_pages(cache, row, paged), None, row, stored.dim)
    return RowCache(
        ptr=pointer(cache, stored.fp8 and tl.uint8),
        head_stride=cache.stride(-2) if stored.kv_heads > 1 else 0,
        dim_stride=cache.stride(-1),
        pages=pages_of(cache, paged),
        scaling=scaling_of(stored.scale, cache, stored.fp8),
        ROW=None,
        DIM=stored.dim,
    )


def _values_lie_in_keys(source: Source) -> bool:
    def layout(stored: Stored) -> tuple[Any, ...]:
        rows = _row_cache(stored)
        return stored.fp8, rows.head_stride, rows.dim_stride, rows.pages.SLOT_STRIDE, rows.pages.PAGE_GAP

    keys, values = source.keys, source.values
    return bool(
        layout(keys) == layout(values) and values.dim <= keys.dim and keys.cache.data_ptr() == values.cache.data_ptr()
    )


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
    return SourceGroup(_row_cache(source.keys), _row_cache(source.values), selection, _values_lie_in_keys(source))


def _suits_hopper(q: torch.Tensor, source: Source, out: torch.Tensor) -> bool:
    """Whether the Gluon kernel can read a source: MLA's dims, with the values in the keys, 16 bytes at a time."""
    is_mla = q.element_size() == 2 and q.shape[2] in (LATENT_DIM, LATENT_DIM + ROPE_DIM) and out.shape[2] == LATENT_DIM
    if not (runs_gluon(q.device) and is_mla and source.keys.scale is None and _values_lie_in_keys(source)):
        return False
    rows = _row_cache(source.keys)
    starts = (q.data_ptr(), *q.stride()[:2], source.keys.cache.data_ptr(), rows.head_stride)
    is_contiguous = q.stride(2) == rows.dim_stride == out.stride(2) == 1
    return is_contiguous and all(map(is_seen_aligned, (*starts, rows.pages.SLOT_STRIDE, rows.pages.PAGE_GAP)))


def _portable_config(q: torch.Tensor, sources: tuple[Source, ...], tiling: Tiling, group: int) -> Config:
    v_dim = sources[0].values.dim
    widths, v_widths = chunk_widths(q.shape[2], tiling.chunk), chunk_widths(v_dim, tiling.chunk)
    return Config(
        group=group,
        rows=tiling.tile.rows,
        keys=tiling.tile.keys,
        v_dim=v_dim,
        widths=widths,
        v_widths=widths[: len(v_widths)] if any(map(_values_lie_in_keys, sources)) else v_widths,
        e4m3=fp8_format(torch.float8_e4m3fn, q.device),
        read_ahead=tiling.read_ahead,
        prefetch=tiling.prefetch and all(source.keys.cache.numel() > 0 for source in sources),
        precision=dot_precision(q, on_tensor_cores=False),
    )


@dataclass
class SparseCall:
    """A call's arguments, and the choices that hold for all its launches."""

    q: torch.Tensor
    sources: tuple[Source, ...]
    scale: float | None
    sinks: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor
    statistics: Statistics | None = None

    def __post_init__(self) -> None:
        q, sources, (queries, heads, dim) = self.q, self.sources, self.q.shape
        kv_heads, tiled_for = sources[0].keys.kv_heads, LARGE_BATCH if self.batch_invariant else queries
        group = group_size(heads, kv_heads)
        self.on_hopper = all(_suits_hopper(q, source, self.out) for source in sources)
        self.config: Config | HopperConfig
        if self.on_hopper:
            keeps_largest = self.statistics is not None and self.statistics.max_logits_ptr is not None
            (self.tile, self.config), resident = hopper_config(sources, tiled_for, group, keeps_largest), 1
        else:
            tiling = tiling_for(q, sources, tiled_for, group, _values_lie_in_keys(sources[0]))
            self.tile, resident = tiling.tile, tiling.resident
            self.config = _portable_config(q, sources, tiling, group)

        groups, run = [], 0
        for source in sources:
            groups.append(_source_group(source, run))
            run += ceil_div(source.slots.shape[-1], self.tile.keys) * self.tile.keys
        self.tasks = queries * kv_heads * ceil_div(group, self.tile.rows)  # in each split
        split_keys = split_size(LARGE_BATCH if self.batch_invariant else self.tasks, run, self.tile, resident, q.device)
        self.problem = Problem(
            q=QueryHeads(q, *q.stride()),
            sources=Sources(groups[0], groups[1] if len(groups) > 1 else None, len(groups)),
            sinks=vector(self.sinks),
            scale=scale_or_default(self.scale, dim),
            k=sum(source.slots.shape[-1] for source in sources),
            kv_heads=kv_heads,
            splits=maximum(ceil_div(run, split_keys), 1),
            split_keys=split_keys,
        )
        self.output = QueryHeads(self.out, *self.out.stride())

    def attend(self, kernel: Any, **arguments: Any) -> Launch:
        """Launch a kernel of `attention.py`, or its namesake for Hopper."""
        programs = self.tasks * self.problem.splits
        if self.on_hopper:
            from .hopper import attention

            kernel, arguments = getattr(attention, f"hopper_{kernel.fn.__name__}"), arguments | {"tasks": programs}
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
        """Those that give the output and the statistics."""
        if self.problem.splits == 1:
            return [self.attend(sparse_attention_kernel, out=self.output, statistics=self.statistics)]
        partials = self.new_partials(extra_floats=1)
        return [
            self.attend(sparse_split_kernel, partials_ptr=partials.ptr, width=partials.width),
            self.merge(sparse_merge_kernel, partials, statistics=self.statistics),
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
    sources, statistics = check_sources(q, **source_arguments), Statistics(lse, None, math.log(2))
    return SparseCall(q, sources, scale, sinks, batch_invariant, out, statistics).launches()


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
    statistics = Statistics(lse, max_logits, 1.0 if base_2 else math.log(2))
    return SparseCall(q, sources, scale, sinks, batch_invariant, out, statistics).launches()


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
