"""Drop-in replacements for SGLang 1.0's top-k kernels and its conversion of token positions to cache slots.

They have SGLang's names and parameters. Names that end in `_ref` use plain PyTorch, and the others the `"auto"` back
end. Index inputs are int32 or int64. Any page size works, and a position, row or page that is out of range gives -1.

The top-k functions make the same launches, and need the same scratch, as `sparse_pagetable.topk`. They take any k up
to 8,192, and float32, float16 or bfloat16 scores with any strides, which they never write to.

- They rank as SGLang does, not as `topk` does: NaN is highest, and -inf can be chosen. So a row always gives
  `min(length, k)` positions, followed by -1.
- Results are in order of position, and ties go to the lower position, with or without `deterministic`.
- An output may have any strides.
"""

from collections.abc import Sequence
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
    """Find the top k positions of each row.

    Args:
        score: `[queries, positions]`, the scores to rank.
        lengths: `[queries]`, how many positions each query may see.
        topk: k.
        row_starts: `[queries]`, the column from which each row's positions count, like `topk`'s `starts`.

    Returns:
        The positions, `[queries, topk]` in int32.
    """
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
    """Find the top k positions of each row, and map them to slots through a table whose pages hold one token.

    Args:
        score: `[queries, positions]`, the scores to rank.
        lengths: `[queries]`, as in `fast_topk_v2`.
        page_table_size_1: `[requests, positions]`, the slot of each position of each request.
        cu_seqlens_q: `[requests + 1]`, running totals of the requests' queries. As in SGLang, a call with no
            `row_starts` and as many requests as queries is taken for decode: query i then uses row i of the table.
        topk: k.
        row_starts: `[queries]`, as in `fast_topk_v2`.

    Returns:
        The slots, `[queries, topk]` in int32.
    """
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
    """Find the top k positions of each row, and add the row's offset to them.

    Args:
        score: `[queries, positions]`, the scores to rank.
        lengths: `[queries]`, as in `fast_topk_v2`.
        topk_indices_offset: `[queries]`, what to add to each row's positions. Padding stays -1.
        topk: k.
        row_starts: `[queries]`, as in `fast_topk_v2`.

    Returns:
        The positions plus their offsets, `[queries, topk]` in int32.
    """
    check_given(topk_indices_offset=topk_indices_offset)
    return engine_topk(score, topk, lengths, starts=row_starts, offsets=topk_indices_offset)


def plan_topk_v2(
    seq_lens: torch.Tensor, static_threshold: int = -1, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a placeholder for SGLang's top-k schedule, which the kernels here do not need.

    It launches nothing and writes nothing, so it needs no `precompile`. Never pass its result to SGLang's own kernels.

    Args:
        seq_lens: `[queries]`. Its values are not read.
        static_threshold: ignored.
        out: `[queries + 1, 2]`, int32, to be returned unchanged.

    Returns:
        `out`, or an uninitialised tensor `[queries + 1, 2]` in int32.
    """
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
    """Write the slots of each row's top k positions.

    Args:
        scores: `[queries, positions]`, the scores to rank.
        seq_lens: `[queries]`, how many positions each query may see.
        page_tables: `[queries, pages]`, each query's pages. If None, the positions are written instead of slots.
        out_page_indices: `[queries, k]`, int32, to hold the slots. Its width sets k.
        page_size: the number of tokens in a page.
        metadata: `[queries + 1, 2]`, from either project's `plan_topk_v2`. It is ignored.
        out_raw_indices: `[queries, k]`, int32, to hold the positions as well. It must be None if `page_tables` is.
        deterministic: has no effect.
        trigger_at_entry: has no effect.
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
    """Write each row's top k positions plus the row's offset, as `fast_topk_transform_ragged_fused` returns them.

    Args:
        scores: `[queries, positions]`, the scores to rank.
        seq_lens: `[queries]`, how many positions each query may see.
        out_offsets: `[queries]`, what to add to each row's positions. Padding stays -1.
        out_indices: `[queries, k]`, int32, to hold the result. Its width sets k.
        row_starts: `[queries]`, as in `fast_topk_v2`.
        deterministic: has no effect.
    """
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
    """Write the slots of each row's top k positions, for rows that start at different columns.

    Args:
        scores: `[queries, positions]`, the scores to rank.
        seq_lens: `[queries]`, how many positions each query may see.
        page_tables: `[requests, pages]`, each request's pages.
        out_page_indices: `[queries, k]`, int32, to hold the slots. Its width sets k.
        page_size: the number of tokens in a page.
        row_starts: `[queries]`, as in `fast_topk_v2`.
        row_to_batch: `[queries]`, each query's row of `page_tables`. By default, query i uses row i.
        deterministic: has no effect.
    """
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
        check_cu_seqlens("cu_seqlens", cu_seqlens_q, topk_indices.device)
        rows = torch.arange(queries, device=topk_indices.device)
        rows, cu_seqlens_q = rows.masked_fill_(rows >= cu_seqlens_q[-1], -1), None
    result = topk_indices.new_empty((output_num_tokens, k), dtype=torch.int32)
    indices, out = topk_indices[:queries], result[:queries]
    lookup(page_table, indices, page_size=page_size, cu_seqlens=cu_seqlens_q, rows=rows, out=out, backend=backend)
    if queries < output_num_tokens:
        result[queries:] = -1
    return result


def transform_index_page_table_decode(
    page_table: torch.Tensor, topk_indices: torch.Tensor, result: torch.Tensor | None = None, page_size: int = 1
) -> torch.Tensor:
    """Map the positions of a decode batch to cache slots, as `sparse_pagetable.lookup` does.

    `transform_index_page_table_decode_fast` is the same function.

    Args:
        page_table: `[queries, pages]`. Query i uses row i.
        topk_indices: `[queries, k]`, the positions to map.
        result: `[queries, k]`, int32, to hold the slots. It may be `topk_indices` itself.
        page_size: the number of tokens in a page.

    Returns:
        The slots, `[queries, k]` in int32.
    """
    return _decode("auto", page_table, topk_indices, result, page_size)


def transform_index_page_table_decode_ref(
    page_table: torch.Tensor, topk_indices: torch.Tensor, result: torch.Tensor | None = None, page_size: int = 1
) -> torch.Tensor:
    """Compute `transform_index_page_table_decode` in plain PyTorch.

    Args:
        page_table: `[queries, pages]`. Query i uses row i.
        topk_indices: `[queries, k]`, the positions to map.
        result: `[queries, k]`, int32, to hold the slots. It may be `topk_indices` itself.
        page_size: the number of tokens in a page.

    Returns:
        The slots, `[queries, k]` in int32.
    """
    return _decode("torch", page_table, topk_indices, result, page_size)


def transform_index_page_table_prefill(
    page_table: torch.Tensor,
    topk_indices: torch.Tensor,
    extend_lens_cpu: Sequence[int],
    page_size: int = 1,
    output_num_tokens: int | None = None,
    page_table_is_expanded: bool = False,
    cu_seqlens_q: torch.Tensor | None = None,
) -> torch.Tensor:
    """Map the positions of a packed prefill batch to cache slots, as `sparse_pagetable.lookup` does.

    `transform_index_page_table_prefill_fast` is the same function.

    To use it in a CUDA graph, pass `cu_seqlens_q`, so that each replay follows the new lengths. Without it, the lengths
    come from the host, and unless the table is expanded they need a copy to the GPU, which a graph cannot capture.
    Padding rows take an extra PyTorch launch, and an expanded table with `cu_seqlens_q` takes a few, with some scratch.

    Args:
        page_table: `[requests, pages]`, or `[queries, pages]` if `page_table_is_expanded`.
        topk_indices: `[queries, k]`, the positions to map. Queries past the last request give rows of -1.
        extend_lens_cpu: the number of queries of each request, as a list or a CPU tensor. The sum is at most `queries`.
        page_size: the number of tokens in a page.
        output_num_tokens: the number of rows to return, padded with rows of -1. At least `queries`, the default.
        page_table_is_expanded: whether the table has a row for each query, instead of one for each request.
        cu_seqlens_q: `[requests + 1]`, running totals of the requests' queries, used instead of `extend_lens_cpu`.

    Returns:
        The slots, `[output_num_tokens, k]` in int32.
    """
    return _prefill(
        "auto", page_table, topk_indices, extend_lens_cpu, page_size, output_num_tokens, page_table_is_expanded,
        cu_seqlens_q,
    )  # fmt: skip


def transform_index_page_table_prefill_ref(
    page_table: torch.Tensor,
    topk_indices: torch.Tensor,
    extend_lens_cpu: Sequence[int],
    page_size: int = 1,
    output_num_tokens: int | None = None,
    page_table_is_expanded: bool = False,
    cu_seqlens_q: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `transform_index_page_table_prefill` in plain PyTorch. The arguments mean the same.

    Args:
        page_table: `[requests, pages]`, or `[queries, pages]` if `page_table_is_expanded`.
        topk_indices: `[queries, k]`, the positions to map.
        extend_lens_cpu: the number of queries of each request.
        page_size: the number of tokens in a page.
        output_num_tokens: the number of rows to return.
        page_table_is_expanded: whether the table has a row for each query.
        cu_seqlens_q: `[requests + 1]`, running totals of the requests' queries.

    Returns:
        The slots, `[output_num_tokens, k]` in int32.
    """
    return _prefill(
        "torch", page_table, topk_indices, extend_lens_cpu, page_size, output_num_tokens, page_table_is_expanded,
        cu_seqlens_q,
    )  # fmt: skip


transform_index_page_table_decode_fast = transform_index_page_table_decode
transform_index_page_table_prefill_fast = transform_index_page_table_prefill
