"""Scoring keys against queries, from their pages or from a packed batch."""

from collections.abc import Sequence
from typing import Annotated

import torch

from ._checks import check_cache, check_unquantized_cache
from ._pages import KEY_DTYPES, UNQUANTIZED_DTYPES, page_size_of
from ._runtime.backend import Backend
from ._runtime.checks import (
    INDEX_DTYPES,
    MAX_ROW_ELEMENTS,
    check_bool,
    check_int,
    check_page_table,
    check_table_rows,
    check_tensor,
    is_traced,
)
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, Free, Table
from ._runtime.plan import Result

# A query's heads stay on the chip while a program loops over its keys.
MAX_SCORED_HEADS, MAX_SCORED_DIM = 128, 256
MAX_QUERIES_PER_ROW = 2**30
_FOR_GRADIENT = "compute the scores in PyTorch from the unquantised queries and keys"


def _check_queries(
    q: torch.Tensor,
    weights: torch.Tensor,
    q_scales: torch.Tensor | None,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    check_tensor("q", q, ["queries", "heads", "head_dim"], dtypes=dtypes, device=device)
    queries, heads, head_dim = q.shape
    if heads > MAX_SCORED_HEADS or head_dim > MAX_SCORED_DIM:
        raise ValueError(
            f"q must have at most {MAX_SCORED_HEADS} heads of at most {MAX_SCORED_DIM}, got {heads} of {head_dim}"
        )
    check_tensor("weights", weights, [queries, heads], dtypes=[torch.float32], device=device)
    if q_scales is not None:
        check_tensor("q_scales", q_scales, [queries, heads], dtypes=[torch.float32], device=device)


def _check_rows(
    queries: int, page_table: torch.Tensor, cu_seqlens: torch.Tensor | None, rows: torch.Tensor | None, per_row: int
) -> None:
    check_int("queries_per_row", per_row, 1, MAX_QUERIES_PER_ROW)
    if is_traced(per_row):
        return
    if per_row == 1:
        check_table_rows("q", queries, page_table, cu_seqlens, rows)
    elif rows is not None or cu_seqlens is not None:
        raise ValueError(f"queries_per_row must be 1 with rows or cu_seqlens, got {per_row}")
    elif queries > page_table.shape[0] * per_row:
        raise ValueError(
            f"q must have at most {per_row} queries for each of page_table's {page_table.shape[0]} rows, got {queries}"
        )


def _result(queries: int, max_len: int, fill: bool) -> Result:
    check_bool("fill", fill)
    check_int("max_len", max_len, 0, MAX_ROW_ELEMENTS)
    return Result("out", (queries, max_len), torch.float32)


@operation(for_gradient=_FOR_GRADIENT)
def scores_op(
    cache: Cache,
    page_table: Table,
    q: Batched,
    weights: Batched,
    lengths: Batched,
    q_scales: Batched | None,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    queries_per_row: Annotated[int, Free()],
    max_len: Annotated[int | None, Free()],
    fill: bool,
) -> Result:
    check_tensor("cache", cache, dtypes=[torch.uint8, *UNQUANTIZED_DTYPES])
    device, quantized = cache.device, cache.dtype == torch.uint8
    _check_queries(q, weights, q_scales, KEY_DTYPES if quantized else [cache.dtype], device)
    queries, _, head_dim = q.shape
    (check_cache if quantized else check_unquantized_cache)("cache", cache, head_dim)
    check_page_table(page_table, device)
    check_tensor("lengths", lengths, [queries], dtypes=INDEX_DTYPES, device=device)
    _check_rows(queries, page_table, cu_seqlens, rows, queries_per_row)
    return _result(queries, page_table.shape[1] * page_size_of(cache, head_dim) if max_len is None else max_len, fill)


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
    queries_per_row: int = 1,
    max_len: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Score each query against its request's paged keys, as DeepSeek's lightning indexer does.

    For query t and each position `p < lengths[t]`:

    ```text
    out[t, p] = scale[p] * sum over h of weights[t, h] * relu(dot(q[t, h], key[p]))
    ```

    A position scores -inf if its page is negative or past the end, or if it lies beyond the table. So do all positions
    of a query that has no row of the table. Choose the queries' rows with at most one of `cu_seqlens`, `rows` and
    `queries_per_row`. By default, query t uses row t.

    Hopper's fp8 matrix units keep about 14 bits of each dot product. Scores there differ from the reference's in the
    fourth digit, so two nearly equal scores may change order.

    Long requests get more of the GPU than short ones. If there are more queries than requests, up to four neighbouring
    queries of a request share their reads of the keys. A faster kernel runs if all of these hold:

    - The GPU is a Hopper, and Triton's version is from 3.6 to 3.9.
    - The keys are `float8_e4m3fn`, and `head_dim` is 128.
    - The page size is a multiple of 64, and each page starts on a 16-byte boundary.
    - Each head of `q` is contiguous, and starts on a 16-byte boundary.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]`, or the same bytes in vLLM's or DeepGEMM's shape.
            It may instead hold unquantised keys, whose scales count as 1: float16 or bfloat16
            `[pages, page_size, head_dim]` or `[pages, page_size, 1, head_dim]`, with any strides. Write and move such
            keys with the kv-copy package.
        page_table: int32 or int64 `[requests, pages]`. Row r lists request r's pages in order.
        q: `[queries, heads, head_dim]` in the keys' dtype, which for a uint8 cache is `float8_e4m3fn` or
            `float8_e4m3fnuz`. `heads` is at most 128, and `head_dim` at most 256.
        weights: float32 `[queries, heads]`, each head's weight in the sum.
        lengths: int32 or int64 `[queries]`, how many positions each query may see.
        q_scales: float32 `[queries, heads]`, the scales that `quantize` returned with `q`. They multiply the weights.
        cu_seqlens: int32 or int64 `[requests + 1]`. The queries `cu_seqlens[r]:cu_seqlens[r + 1]` use row r of the
            table. This suits prefill and draft tokens.
        rows: int32 or int64 `[queries]`, each query's row of the table.
        queries_per_row: query t uses row `t // queries_per_row`. This suits a fixed number of draft tokens.
        max_len: how many positions the result has, at most 2^30. By default, all that the table covers.
        fill: whether to write -inf from each query's length onwards. If False, those places are left unwritten, and the
            time depends on the lengths instead of on `max_len`.
        out: float32 `[queries, max_len]`, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The scores, float32 `[queries, max_len]`.
    """
    return scores_op(
        cache, page_table, q, weights, lengths, q_scales, cu_seqlens, rows, queries_per_row, max_len, fill, out, backend
    )


@operation(for_gradient=_FOR_GRADIENT)
def packed_scores_op(
    keys: Batched,
    scales: Batched | None,
    q: Batched,
    weights: Batched,
    starts: Batched,
    ends: Batched,
    q_scales: Batched | None,
    max_len: Annotated[int | None, Free()],
    fill: bool,
    relative: bool,
) -> Result:
    check_tensor("keys", keys, ["tokens", "head_dim"], dtypes=KEY_DTYPES + UNQUANTIZED_DTYPES)
    tokens, device = keys.shape[0], keys.device
    if keys.dtype in KEY_DTYPES:
        check_tensor("scales", scales, [tokens], [tokens, 1], dtypes=[torch.float32], device=device)
    elif scales is not None:
        raise TypeError(f"scales must be None for keys of {keys.dtype}, got {type(scales).__name__}")
    _check_queries(q, weights, q_scales, [keys.dtype], device)
    check_tensor("q", q, ["queries", "heads", keys.shape[1]])
    check_int("head_dim", keys.shape[1], 1)
    check_tensor("starts", starts, [q.shape[0]], dtypes=INDEX_DTYPES, device=device)
    check_tensor("ends", ends, [q.shape[0]], dtypes=INDEX_DTYPES, device=device)
    check_bool("relative", relative)
    return _result(q.shape[0], tokens if max_len is None else max_len, fill)


def packed_scores(
    keys: torch.Tensor,
    scales: torch.Tensor | None,
    q: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    max_len: int | None = None,
    fill: bool = True,
    relative: bool = True,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Score each query against a range of unpaged keys, such as `gather` returns.

    The formula and its precision are those of `scores`. Query t scores `keys[starts[t]:ends[t]]`. Any part of that
    range beyond the last key scores -inf. If the start is negative, the whole range does.

    This function is made for prefill, where neighbouring queries have the same start, and up to four of them share
    their reads of the keys. If their starts differ, it does up to four times the arithmetic that it needs.

    The faster Hopper kernel of `scores` runs here too. In place of its condition on pages, `keys` must be contiguous
    and start on a 16-byte boundary.

    Args:
        keys: `[tokens, head_dim]` in `float8_e4m3fn` or `float8_e4m3fnuz`, or unquantised in float16 or bfloat16.
        scales: float32 `[tokens]` or `[tokens, 1]` for fp8 keys. It must be None for unquantised keys.
        q: `[queries, heads, head_dim]` in the keys' dtype. `heads` is at most 128, and `head_dim` at most 256.
        weights: float32 `[queries, heads]`, each head's weight in the sum.
        starts: int32 or int64 `[queries]`, the index of each query's first key.
        ends: int32 or int64 `[queries]`, the index after each query's last key.
        q_scales: float32 `[queries, heads]`, the scales that `quantize` returned with `q`. They multiply the weights.
        max_len: how many columns the result has, at most 2^30. By default, `tokens`.
        fill: whether to write -inf outside each query's range. If False, those places are left unwritten, and cost no
            time.
        relative: if True, column j of the result is key `starts[t] + j`. If False, it is key j.
        out: float32 `[queries, max_len]`, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The scores, float32 `[queries, max_len]`.
    """
    return packed_scores_op(keys, scales, q, weights, starts, ends, q_scales, max_len, fill, relative, out, backend)
