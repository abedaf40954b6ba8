"""The requests of a paged call: which queries are theirs, and where their keys lie."""

from typing import NamedTuple

import torch

from ._caches import Stored
from ._checks import check_sizes
from ._runtime.checks import INDEX_DTYPES, check_tensor


class Requests(NamedTuple):
    """Request r has the keys from `starts[r]` to `ends[r] + appended`, along its row of the table.

    With `unpaged`, a context is one page of any length: the one that the table names, or without a table page r.
    """

    page_table: torch.Tensor | None
    ends: torch.Tensor
    cu_seqlens: torch.Tensor | None
    queries_each: int = 1  # without `cu_seqlens`
    starts: torch.Tensor | None = None  # zeros by default
    appended: int = 0
    unpaged: bool = False

    @property
    def num_requests(self) -> int:
        return self.ends.shape[0]

    def capacity(self, keys: Stored) -> int:
        """The positions in a row."""
        return keys.cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


def check_indices(name: str, indices: torch.Tensor, q: torch.Tensor, *shape: int | str) -> None:
    check_tensor(name, indices, shape, dtypes=INDEX_DTYPES, device=q.device)


def check_requests(q: torch.Tensor, keys: Stored, requests: Requests) -> Requests:
    """Its `ends` have been checked."""
    number, each, table = requests.num_requests, requests.queries_each, requests.page_table
    if requests.cu_seqlens is not None:
        check_indices("cu_seqlens", requests.cu_seqlens, q, "requests + 1")
        if (entries := requests.cu_seqlens.shape[0]) != number + 1:
            raise ValueError(f"cu_seqlens must have one entry more than the {number} context lengths, got {entries}")
    elif q.shape[0] != number * each:
        raise ValueError(
            f"q must have {number * each} queries, {each} for each of the {number} requests, got {q.shape[0]}"
        )
    if table is not None:
        check_indices("page_table", table, q, "requests", 1 if requests.unpaged else "pages")
    name, rows = ("k_cache", keys.cache) if table is None else ("page_table", table)
    if rows.shape[0] < number:
        raise ValueError(f"{name} must have a row for each of the {number} requests, got {rows.shape[0]}")
    check_sizes("q", [q.shape[0]])
    check_sizes(name if table is None else f"{name} times the page size", [requests.capacity(keys)])
    return requests
