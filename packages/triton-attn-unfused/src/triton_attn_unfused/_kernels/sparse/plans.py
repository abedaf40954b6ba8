"""The launches and scratch behind `sparse_attention` and `sparse_attention_with_probs`."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from ..._checks import scale_or_default
from ..._runtime import mla_row
from ..._runtime.device_fp8 import fp8_format
from ..._runtime.device_functions import vector
from ..._runtime.gpu import is_seen_aligned, runs_gluon
from ..._runtime.plan import Launch, pointer, scratch
from ..._runtime.sizes import ceil_div, maximum
from ..._sparse import sparse_attention_op, sparse_attention_with_probs_op
from ..partials import partial_width
from ..precision import dot_precision
from ..tiles import (
    SPARSE_MERGE_SPLITS,
    HopperSparseConfig,
    SparseTiling,
    chunk_widths,
    hopper_sparse_config,
    hopper_sparse_programs,
    merge_tile,
    sparse_split_keys,
    sparse_tiling,
)
from ..vectors import group_size
from .attention import Config, Problem, sparse_attention_kernel, sparse_split_kernel, sparse_split_probs_kernel
from .merge import Partials, QueryHeads, sparse_merge_kernel, sparse_merge_probs_kernel
from .rows import RowCache, Selection


def _row_cache(cache: torch.Tensor, dim: int) -> RowCache:
    if cache.dtype in mla_row.CACHE_DTYPES:
        return RowCache(pointer(cache, tl.uint8), head_stride=0, dim_stride=1, SLOT_STRIDE=cache.stride(0), DIM=dim)
    return RowCache(cache, cache.stride(1), cache.stride(2), SLOT_STRIDE=cache.stride(0), DIM=dim)


def _suits_hopper(q: torch.Tensor, cache: torch.Tensor, rows: RowCache, out: torch.Tensor) -> bool:
    """Whether the Gluon kernel can take a call whose values lie in its keys: MLA's dims, 16 bytes at a time."""
    dims = (mla_row.LATENT_DIM, mla_row.LATENT_DIM + mla_row.ROPE_DIM)
    if not (runs_gluon(q.device) and q.element_size() == 2 and q.shape[2] in dims and out.shape[2] == dims[0]):
        return False
    starts = (q.data_ptr(), *q.stride()[:2], cache.data_ptr(), rows.SLOT_STRIDE, rows.head_stride)
    return q.stride(2) == rows.dim_stride == out.stride(2) == 1 and all(map(is_seen_aligned, starts))


def _portable_config(
    q: torch.Tensor, k_cache: torch.Tensor, tiling: SparseTiling, group: int, v_dim: int, v_in_k: bool
) -> Config:
    widths, v_widths = chunk_widths(q.shape[2], tiling.chunk), chunk_widths(v_dim, tiling.chunk)
    prefetches = tiling.prefetch and k_cache.shape[0] > 0
    return Config(
        group=group,
        rows=tiling.tile.rows,
        keys=tiling.tile.keys,
        widths=widths,
        v_widths=widths[: len(v_widths)] if v_in_k else v_widths,
        v_in_k=v_in_k,
        format=fp8_format(torch.float8_e4m3fn, q.device) if k_cache.dtype in mla_row.CACHE_DTYPES else None,
        read_ahead=tiling.read_ahead,
        prefetch_bytes=k_cache.shape[-1] * k_cache.element_size() if prefetches else 0,
        precision=dot_precision(q, on_tensor_cores=False),
    )


@dataclass
class SparseCall:
    """A call's arguments, and the choices that hold for all its launches."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    slots: torch.Tensor
    scale: float | None
    sinks: torch.Tensor | None
    out: torch.Tensor

    def __post_init__(self) -> None:
        q, k_cache, v_cache, slots = self.q, self.k_cache, self.v_cache, self.slots
        (queries, heads, dim), k, v_dim = q.shape, slots.shape[1], self.out.shape[2]
        fp8 = k_cache.dtype in mla_row.CACHE_DTYPES
        kv_heads, keys, values = 1 if fp8 else k_cache.shape[1], _row_cache(k_cache, dim), _row_cache(v_cache, v_dim)
        same_strides = all(
            getattr(keys, name) == getattr(values, name) for name in ("SLOT_STRIDE", "head_stride", "dim_stride")
        )
        v_in_k = bool(same_strides and v_dim <= dim and k_cache.data_ptr() == v_cache.data_ptr())

        group = group_size(heads, kv_heads)
        self.on_hopper = v_in_k and _suits_hopper(q, k_cache, keys, self.out)
        self.config: Config | HopperSparseConfig
        if self.on_hopper:
            (self.tile, self.config), resident = hopper_sparse_config(q, kv_heads, group, fp8), 1
        else:
            tiling = sparse_tiling(q, (k_cache, v_cache), kv_heads, group, v_dim, v_in_k)
            self.tile, resident = tiling.tile, tiling.resident
            self.config = _portable_config(q, k_cache, tiling, group, v_dim, v_in_k)
        self.tasks = queries * kv_heads * ceil_div(group, self.tile.rows)  # in each split
        split_keys = sparse_split_keys(self.tasks, k, self.tile, resident, q.device)
        self.problem = Problem(
            q=QueryHeads(q, *q.stride()),
            k_cache=keys,
            v_cache=values,
            slots=Selection(slots, slots.stride(0), slots.stride(1), k, k_cache.shape[0]),
            sinks=vector(self.sinks),
            scale=scale_or_default(self.scale, dim),
            kv_heads=kv_heads,
            splits=maximum(ceil_div(k, split_keys), 1),
            split_keys=split_keys,
        )
        self.output = QueryHeads(self.out, *self.out.stride())

    def attend(self, kernel: Any, **arguments: Any) -> Launch:
        """Launch a kernel of `attention.py`, or its namesake for Hopper."""
        programs = self.tasks * self.problem.splits
        if self.on_hopper:
            from .hopper import attention

            kernel, arguments = getattr(attention, f"hopper_{kernel.fn.__name__}"), arguments | {"tasks": programs}
            programs = hopper_sparse_programs(programs, self.q.device)
        options = self.tile.compiler_options()
        return Launch(kernel, programs, problem=self.problem, CONFIG=self.config, **arguments, **options)

    def new_partials(self, extra_floats: int = 0) -> Partials:
        (queries, heads, v_dim), splits = self.out.shape, self.problem.splits
        width = partial_width(v_dim, extra_floats)
        return Partials(
            scratch("partials", queries * heads * splits * width, torch.float32), heads, splits, width, v_dim
        )

    def merge(self, kernel: Any, partials: Partials, **arguments: Any) -> Launch:
        (queries, heads, v_dim) = self.out.shape
        tile = merge_tile(partials.splits, v_dim, SPARSE_MERGE_SPLITS)
        return Launch(
            kernel, queries * heads * tile.per_row, partials=partials, out=self.output, TILE=tile, **arguments
        )


@sparse_attention_op.plan
def plan_sparse_attention(lse: torch.Tensor, **arguments: Any) -> list[Launch]:
    call = SparseCall(**arguments)
    if call.problem.splits == 1:
        return [call.attend(sparse_attention_kernel, out=call.output, lse_ptr=lse)]
    partials = call.new_partials()
    return [
        call.attend(sparse_split_kernel, partials_ptr=partials.ptr, width=partials.width),
        call.merge(sparse_merge_kernel, partials, sinks=call.problem.sinks, lse_ptr=lse),
    ]


@sparse_attention_with_probs_op.plan
def plan_sparse_attention_with_probs(probs: torch.Tensor, **arguments: Any) -> list[Launch]:
    call = SparseCall(**arguments)
    k, split_keys, keys = probs.shape[2], call.problem.split_keys, call.tile.keys
    partials = call.new_partials(extra_floats=split_keys // keys)
    return [
        call.attend(sparse_split_probs_kernel, partials_ptr=partials.ptr, width=partials.width, probs_ptr=probs),
        call.merge(sparse_merge_probs_kernel, partials, probs_ptr=probs, k=k, split_keys=split_keys, KEYS=keys),
    ]
