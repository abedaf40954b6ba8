"""SGLang's names for the top k and `lookup`. `_ref` names use PyTorch, the rest the `auto` back end."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from .._engine_topk import engine_topk
from .._lookup import lookup
from .._runtime.backend import Backend
from .._runtime.checks import INDEX_DTYPES, check_bool, check_cu_seqlens, check_int, check_tensor
from .._runtime.compat import renaming
from .._topk import MAX_TOP_K
from ._checks import check_given

__all__ = [
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "plan_topk_v2",
    "topk_transform_packed_v2",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
    "transform_index_page_table_decode",
    "transform_index_page_table_decode_fast",
    "transform_index_page_table_decode_ref",
    "transform_index_page_table_prefill",
    "transform_index_page_table_prefill_fast",
    "transform_index_page_table_prefill_ref",
]


@renaming(scores="score", k="topk", starts="row_starts")
def fast_topk_v2(
    score: torch.Tensor, lengths: torch.Tensor, topk: int, row_starts: torch.Tensor | None = None
) -> torch.Tensor:
    """The best positions among each row's `lengths` scores from `row_starts` on, counted from there."""
    return engine_topk(score, topk, lengths, starts=row_starts)


@renaming(scores="score", k="topk", starts="row_starts", page_table="page_table_size_1", cu_seqlens="cu_seqlens_q")
def fast_topk_transform_fused(
    score: torch.Tensor,
    lengths: torch.Tensor,
    page_table_size_1: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    topk: int,
    row_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """The slots of `fast_topk_v2`'s positions, through the table's row for each query's request."""
    check_given(page_table_size_1=page_table_size_1, cu_seqlens_q=cu_seqlens_q)
    return engine_topk(score, topk, lengths, starts=row_starts, page_table=page_table_size_1, cu_seqlens=cu_seqlens_q)


@renaming(scores="score", k="topk", starts="row_starts", offsets="topk_indices_offset")
def fast_topk_transform_ragged_fused(
    score: torch.Tensor,
    lengths: torch.Tensor,
    topk_indices_offset: torch.Tensor,
    topk: int,
    row_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fast_topk_v2`'s positions plus each row's offset. Padding stays -1."""
    check_given(topk_indices_offset=topk_indices_offset)
    return engine_topk(score, topk, lengths, starts=row_starts, offsets=topk_indices_offset)


def plan_topk_v2(
    seq_lens: torch.Tensor, static_threshold: int = -1, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """A tensor of the shape of SGLang's plan. The kernels here need none, so nothing is launched or written."""
    check_tensor("seq_lens", seq_lens, ["queries"], dtypes=INDEX_DTYPES)
    check_int("static_threshold", static_threshold)
    shape = seq_lens.shape[0] + 1, 2
    if out is None:
        return seq_lens.new_empty(shape, dtype=torch.int32)
    check_tensor("out", out, shape, dtypes=[torch.int32], device=seq_lens.device)
    return out


def _width_of(out: torch.Tensor) -> int:
    """k, for the names that take it from their output."""
    if not (isinstance(out, torch.Tensor) and out.ndim == 2 and out.shape[1] <= MAX_TOP_K):
        check_tensor("out", out, ["queries", "k"])
        raise ValueError(f"out must have at most {MAX_TOP_K} columns, got {out.shape[1]}")
    return out.shape[1]


@renaming(lengths="seq_lens", page_table="page_tables", out="out_page_indices", positions="out_raw_indices")
def topk_transform_paged_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor | None,
    out_page_indices: torch.Tensor,
    page_size: int,
    metadata: torch.Tensor,
    out_raw_indices: torch.Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Write the slots of each row's best positions, or with no table the positions. `out_raw_indices` gets those too.

    Ties always go as `deterministic` asks. `metadata` and `trigger_at_entry` only schedule SGLang's kernels.
    """
    check_bool("deterministic", deterministic)
    check_bool("trigger_at_entry", trigger_at_entry)
    k, out = _width_of(out_page_indices), out_page_indices
    engine_topk(scores, k, seq_lens, page_table=page_tables, page_size=page_size, positions=out_raw_indices, out=out)


@renaming(lengths="seq_lens", starts="row_starts", offsets="out_offsets", out="out_indices")
def topk_transform_ragged_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    out_offsets: torch.Tensor,
    out_indices: torch.Tensor,
    row_starts: torch.Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Write what `fast_topk_transform_ragged_fused` returns. Ties always go as `deterministic` asks."""
    check_given(out_offsets=out_offsets)
    check_bool("deterministic", deterministic)
    engine_topk(scores, _width_of(out_indices), seq_lens, starts=row_starts, offsets=out_offsets, out=out_indices)


@renaming(
    lengths="seq_lens", starts="row_starts", page_table="page_tables", rows="row_to_batch", out="out_page_indices"
)
def topk_transform_packed_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor,
    out_page_indices: torch.Tensor,
    page_size: int,
    *,
    row_starts: torch.Tensor,
    row_to_batch: torch.Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Write the slots of `fast_topk_v2`'s positions, through row `row_to_batch[i]` of the table, or else row i."""
    check_given(page_tables=page_tables, row_starts=row_starts)
    check_bool("deterministic", deterministic)
    k, out = _width_of(out_page_indices), out_page_indices
    engine_topk(
        scores, k, seq_lens, starts=row_starts, page_table=page_tables, page_size=page_size, rows=row_to_batch, out=out
    )


@renaming(indices="topk_indices", out="result")
def _decode(
    backend: Backend,
    page_table: torch.Tensor,
    topk_indices: torch.Tensor,
    result: torch.Tensor | None = None,
    page_size: int = 1,
) -> torch.Tensor:
    """Query i's positions to slots, through row i of the table."""
    return lookup(page_table, topk_indices, page_size=page_size, out=result, backend=backend)


@renaming(indices="topk_indices", cu_seqlens="cu_seqlens_q")
def _prefill(
    backend: Backend,
    page_table: torch.Tensor,
    topk_indices: torch.Tensor,
    extend_lens_cpu: Sequence[int],
    page_size: int = 1,
    output_num_tokens: int | None = None,
    page_table_is_expanded: bool = False,
    cu_seqlens_q: torch.Tensor | None = None,
) -> torch.Tensor:
    """Packed queries' positions to slots, padded with rows of -1 up to `output_num_tokens`.

    Without `cu_seqlens_q` the lengths are copied from the host, which a CUDA graph cannot capture.
    """
    check_tensor("topk_indices", topk_indices, ["queries", "k"])
    check_bool("page_table_is_expanded", page_table_is_expanded)
    queries, k = topk_indices.shape
    if isinstance(extend_lens_cpu, torch.Tensor) and extend_lens_cpu.is_cpu:
        extend_lens_cpu = extend_lens_cpu.tolist()
    if not isinstance(extend_lens_cpu, Sequence):
        raise TypeError(f"extend_lens_cpu must be a list of ints, got {type(extend_lens_cpu).__name__}")
    for length in extend_lens_cpu:
        check_int("each of extend_lens_cpu", length, 0)
    totals = [0, *accumulate(extend_lens_cpu)]
    if totals[-1] > queries:
        raise ValueError(f"extend_lens_cpu must sum to at most topk_indices' {queries} rows, got {totals[-1]}")
    if output_num_tokens is None:
        output_num_tokens = queries
    check_int("output_num_tokens", output_num_tokens, queries)

    rows = None
    if not page_table_is_expanded:
        cu_seqlens_q = torch.tensor(totals, device=topk_indices.device) if cu_seqlens_q is None else cu_seqlens_q
    elif cu_seqlens_q is None:
        queries = totals[-1]
    else:  # a table row per query, for as many queries as the totals hold when a graph replays
        check_cu_seqlens(cu_seqlens_q, topk_indices.device)
        rows = torch.arange(queries, device=topk_indices.device)
        rows, cu_seqlens_q = rows.masked_fill_(rows >= cu_seqlens_q[-1], -1), None
    result = topk_indices.new_empty((output_num_tokens, k), dtype=torch.int32)
    indices, out = topk_indices[:queries], result[:queries]
    lookup(page_table, indices, page_size=page_size, cu_seqlens=cu_seqlens_q, rows=rows, out=out, backend=backend)
    if queries < output_num_tokens:
        result[queries:] = -1
    return result


transform_index_page_table_decode = transform_index_page_table_decode_fast = partial(_decode, "auto")
transform_index_page_table_decode_ref = partial(_decode, "torch")
transform_index_page_table_prefill = transform_index_page_table_prefill_fast = partial(_prefill, "auto")
transform_index_page_table_prefill_ref = partial(_prefill, "torch")
