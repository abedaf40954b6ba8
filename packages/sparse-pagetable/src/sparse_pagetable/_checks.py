"""What each operation accepts and returns, for both back ends."""

import torch

from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, INT32_MAX, Result, check_int, check_table_rows, check_tensor

MAX_ROW_ELEMENTS = 2**30
MAX_TOP_K = 8192  # a program holds four times as many scores in its registers


def _check_pages(page_size: int, page_stride: int | None) -> None:
    check_int("page_size", page_size, 1, INT32_MAX)
    if page_stride is not None:
        check_int("page_stride", page_stride, page_size, INT32_MAX)


def _check_lengths(lengths: torch.Tensor | None, queries: torch.Tensor) -> None:
    if lengths is not None:
        check_tensor("lengths", lengths, [queries.shape[0]], dtypes=INDEX_DTYPES, device=queries.device)


def _check_row_limit(name: str, rows: torch.Tensor) -> None:
    if rows.shape[1] > MAX_ROW_ELEMENTS:
        raise ValueError(f"{name} must have rows of at most {MAX_ROW_ELEMENTS}, got {rows.shape[1]}")


def check_lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    lengths: torch.Tensor | None,
    page_size: int,
    page_stride: int | None,
) -> list[Result]:
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES)
    check_tensor("indices", indices, ["queries", "k"], dtypes=INDEX_DTYPES, device=page_table.device)
    _check_pages(page_size, page_stride)
    _check_lengths(lengths, indices)
    check_table_rows("indices", indices.shape[0], page_table, cu_seqlens, rows)
    return [Result(tuple(indices.shape), torch.int32)]


def check_topk(scores: torch.Tensor, lengths: torch.Tensor | None, k: int) -> list[Result]:
    check_tensor("scores", scores, ["queries", "positions"], dtypes=FLOAT_DTYPES)
    _check_row_limit("scores", scores)
    check_int("k", k, 0, MAX_TOP_K)
    _check_lengths(lengths, scores)
    return [Result((scores.shape[0], k), torch.int32)]


def check_topk_slots(
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    page_table: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    k: int,
    page_size: int,
    page_stride: int | None,
) -> list[Result]:
    results = check_topk(scores, lengths, k)
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES, device=scores.device)
    _check_pages(page_size, page_stride)
    check_table_rows("scores", scores.shape[0], page_table, cu_seqlens, rows)
    return results


def _counts_of(name: str, rows: torch.Tensor) -> Result:
    _check_row_limit(name, rows)
    return Result((rows.shape[0],), torch.int32)


def check_compact(slots: torch.Tensor) -> list[Result]:
    check_tensor("slots", slots, ["queries", "k"], dtypes=INDEX_DTYPES)
    return [Result(tuple(slots.shape), slots.dtype), _counts_of("slots", slots)]


def check_lookup_compact(
    page_table: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor, page_size: int, page_stride: int | None
) -> list[Result]:
    (slots,) = check_lookup(page_table, indices, None, rows, None, page_size, page_stride)
    return [slots, _counts_of("indices", indices)]
