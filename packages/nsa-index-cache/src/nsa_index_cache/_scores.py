"""Scoring the cached keys against queries."""

from typing import Annotated

import torch

from ._layout import KEY_DTYPES, MAX_ROW_ELEMENTS, check_cache, page_size_of
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_bool, check_int, check_table_rows, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, Free, Table
from ._runtime.plan import Result

# A query's heads stay on the chip while a program loops over its keys.
MAX_SCORED_HEADS, MAX_SCORED_DIM = 128, 256


@operation(for_gradient="compute the scores in PyTorch from the unquantised queries and keys")
def scores_op(
    cache: Cache,
    page_table: Table,
    q: Batched,
    weights: Batched,
    lengths: Batched,
    q_scales: Batched | None,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    max_len: Annotated[int | None, Free()],
    fill: bool,
) -> Result:
    check_tensor("cache", cache)
    device = cache.device
    check_tensor("q", q, ["queries", "heads", "head_dim"], dtypes=KEY_DTYPES, device=device)
    queries, heads, head_dim = q.shape
    if heads > MAX_SCORED_HEADS or head_dim > MAX_SCORED_DIM:
        raise ValueError(
            f"q must have at most {MAX_SCORED_HEADS} heads of at most {MAX_SCORED_DIM}, got {heads} of {head_dim}"
        )
    check_cache(cache, head_dim)
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES, device=device)
    check_tensor("weights", weights, [queries, heads], dtypes=[torch.float32], device=device)
    if q_scales is not None:
        check_tensor("q_scales", q_scales, [queries, heads], dtypes=[torch.float32], device=device)
    check_tensor("lengths", lengths, [queries], dtypes=INDEX_DTYPES, device=device)
    check_table_rows("q", queries, page_table, cu_seqlens, rows)
    check_bool("fill", fill)
    if max_len is None:
        max_len = page_table.shape[1] * page_size_of(cache, head_dim)
    check_int("max_len", max_len, 0, MAX_ROW_ELEMENTS)
    return Result("out", (queries, max_len), torch.float32)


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
    for a position on a bad page or past the table, and for a query that belongs to no row.
    It has no gradient: `backward` through a new result raises.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]` or `[pages, page_size, head_dim + 4]`.
        page_table: int32 or int64 `[requests, pages]`.
        q: `[queries, heads, head_dim]` in the keys' dtype, `float8_e4m3fn` or `float8_e4m3fnuz`.
        weights: float32 `[queries, heads]`.
        lengths: int32 or int64 `[queries]`, how many positions each query may see.
        q_scales: float32 `[queries, heads]`, as `quantize` gives them with q. They multiply the weights.
        cu_seqlens: `[requests + 1]`; queries `cu_seqlens[r]:cu_seqlens[r + 1]` use row r, and share its reads.
            Decreasing totals give unspecified scores.
        rows: `[queries]`, each query's row, instead of `cu_seqlens`. With neither, query i uses row i.
        max_len: positions in the result; by default all that the table covers.
        fill: write -inf from each length on. If False, those places are left unwritten and cost no time.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return scores_op(cache, page_table, q, weights, lengths, q_scales, cu_seqlens, rows, max_len, fill, out, backend)
