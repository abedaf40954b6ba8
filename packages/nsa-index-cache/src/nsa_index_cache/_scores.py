"""Scoring the cached keys against queries."""

import torch

from . import reference
from ._checks import check_scores
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_scores: Operation[torch.Tensor] = Operation(
    "scores",
    "Tensor cache, Tensor page_table, Tensor q, Tensor weights, Tensor lengths, Tensor? q_scales, "
    "Tensor? cu_seqlens, Tensor? rows",
    "SymInt? max_len, bool fill",
    results=1,
    check=check_scores,
    plan="scores.plan_scores",
    reference=reference.scores,
)


def scores(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    max_len: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return DeepSeek's index scores, float32 `[queries, max_len]`, read straight from the pages.

    For `p < lengths[t]`, `out[t, p] = scale[p] * sum over h of weights[t, h] * relu(q[t, h] . key[p])`. It is -inf
    for a position on a bad page or past the table, and for a query that belongs to no row. For inference: no gradient
    is recorded.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]` or `[pages, page_size, head_dim + 4]`.
        page_table: int32 or int64 `[requests, pages]`.
        q: `[queries, heads, head_dim]` in the keys' dtype, `float8_e4m3fn` or `float8_e4m3fnuz`.
        weights: float32 `[queries, heads]`.
        lengths: int32 or int64 `[queries]`, how many positions each query may see.
        q_scales: float32 `[queries, heads]`, as `quantize` gives them with q. They multiply the weights.
        cu_seqlens: `[requests + 1]`; queries `cu_seqlens[r]:cu_seqlens[r + 1]` use row r, and share its reads.
        rows: `[queries]`, each query's row, instead of `cu_seqlens`. With neither, query i uses row i.
        max_len: positions in the result; by default all that the table covers.
        fill: write -inf from each length on. If False, those places are left unwritten and cost no time.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _scores((cache, page_table, q, weights, lengths, q_scales, cu_seqlens, rows), (max_len, fill), backend, out)
