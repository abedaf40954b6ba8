"""What each operation accepts and returns, for both back ends."""

import torch

from ._runtime.checks import INDEX_DTYPES, INT32_MAX, Result, check_cu_seqlens, check_int, check_tensor

MAX_K = 2**30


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
    device, table_rows = page_table.device, page_table.shape[0]
    check_tensor("indices", indices, ["queries", "k"], dtypes=INDEX_DTYPES, device=device)
    queries = indices.shape[0]
    check_int("page_size", page_size, 1, INT32_MAX)
    if page_stride is not None:
        check_int("page_stride", page_stride, page_size, INT32_MAX)
    if lengths is not None:
        check_tensor("lengths", lengths, [queries], dtypes=INDEX_DTYPES, device=device)

    if rows is not None and cu_seqlens is not None:
        raise ValueError("pass either rows or cu_seqlens, got both")
    if rows is not None:
        check_tensor("rows", rows, [queries], dtypes=INDEX_DTYPES, device=device)
    elif cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, device, table_rows)
    elif queries > table_rows:
        raise ValueError(
            f"without rows or cu_seqlens, indices must have at most page_table's {table_rows} rows, got {queries}"
        )
    return [Result(tuple(indices.shape), torch.int32)]


def _counts_of(name: str, rows: torch.Tensor) -> Result:
    if rows.shape[1] > MAX_K:
        raise ValueError(f"{name} must have rows of at most {MAX_K}, got {rows.shape[1]}")
    return Result((rows.shape[0],), torch.int32)


def check_compact(slots: torch.Tensor) -> list[Result]:
    check_tensor("slots", slots, ["queries", "k"], dtypes=INDEX_DTYPES)
    return [Result(tuple(slots.shape), slots.dtype), _counts_of("slots", slots)]


def check_lookup_compact(
    page_table: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor, page_size: int, page_stride: int | None
) -> list[Result]:
    (slots,) = check_lookup(page_table, indices, None, rows, None, page_size, page_stride)
    return [slots, _counts_of("indices", indices)]
