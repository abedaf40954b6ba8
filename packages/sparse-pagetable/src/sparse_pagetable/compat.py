"""SGLang's names for `lookup`, with its parameter names. `_ref` names use PyTorch, the rest the `auto` back end."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from ._lookup import lookup
from ._runtime.backend import Backend
from ._runtime.checks import check_bool, check_int, check_tensor

__all__ = [
    "transform_index_page_table_decode",
    "transform_index_page_table_decode_fast",
    "transform_index_page_table_decode_ref",
    "transform_index_page_table_prefill",
    "transform_index_page_table_prefill_fast",
    "transform_index_page_table_prefill_ref",
]


def _decode(
    backend: Backend,
    page_table: torch.Tensor,
    topk_indices: torch.Tensor,
    result: torch.Tensor | None = None,
    page_size: int = 1,
) -> torch.Tensor:
    """Query i's positions to slots, through row i of the table."""
    return lookup(page_table, topk_indices, page_size=page_size, out=result, backend=backend)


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
    for length in extend_lens_cpu:
        check_int("each of extend_lens_cpu", length, 0)
    totals = [0, *accumulate(extend_lens_cpu)]
    if totals[-1] > queries:
        raise ValueError(f"extend_lens_cpu must sum to at most topk_indices' {queries} rows, got {totals[-1]}")
    if output_num_tokens is None:
        output_num_tokens = queries
    check_int("output_num_tokens", output_num_tokens, queries)

    if page_table_is_expanded:  # a table row per query
        queries, cu_seqlens_q = totals[-1], None
    elif cu_seqlens_q is None:
        cu_seqlens_q = torch.tensor(totals, device=topk_indices.device)
    result = topk_indices.new_empty((output_num_tokens, k), dtype=torch.int32)
    indices, out = topk_indices[:queries], result[:queries]
    lookup(page_table, indices, page_size=page_size, cu_seqlens=cu_seqlens_q, out=out, backend=backend)
    if queries < output_num_tokens:
        result[queries:] = -1
    return result


transform_index_page_table_decode = transform_index_page_table_decode_fast = partial(_decode, "auto")
transform_index_page_table_decode_ref = partial(_decode, "torch")
transform_index_page_table_prefill = transform_index_page_table_prefill_fast = partial(_prefill, "auto")
transform_index_page_table_prefill_ref = partial(_prefill, "torch")
