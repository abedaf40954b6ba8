"""SGLang's names for `lookup`, with its parameter names. `_ref` names use PyTorch, the rest the `auto` back end."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from .._lookup import lookup
from .._runtime.backend import Backend
from .._runtime.checks import check_bool, check_cu_seqlens, check_int, check_tensor
from .._runtime.compat import renaming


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
