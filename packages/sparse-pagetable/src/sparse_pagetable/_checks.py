"""The checks that several operations share."""

import torch

from ._runtime.checks import INDEX_DTYPES, INT32_MAX, MAX_ROW_ELEMENTS, check_int, check_tensor


def check_pages(page_size: int, page_stride: int | None) -> None:
    check_int("page_size", page_size, 1, INT32_MAX)
    if page_stride is not None:
        check_int("page_stride", page_stride, page_size, INT32_MAX)


def check_per_query(name: str, indices: torch.Tensor | None, queries: torch.Tensor) -> None:
    """Check an optional vector that has an entry for each row of `queries`."""
    if indices is not None:
        check_tensor(name, indices, [queries.shape[0]], dtypes=INDEX_DTYPES, device=queries.device)


def check_row_limit(name: str, rows: torch.Tensor) -> None:
    if rows.shape[1] > MAX_ROW_ELEMENTS:
        raise ValueError(f"{name} must have rows of at most {MAX_ROW_ELEMENTS}, got {rows.shape[1]}")
