"""The requests of a paged call: which queries are theirs, and where their keys lie."""

from typing import NamedTuple

import torch

from ._caches import Stored
from ._checks import check_sizes
from ._runtime.checks import INDEX_DTYPES, check_tensor


class Requests(NamedTuple):
    """Request r has the keys from `starts[r]` to `ends[r] + appended`, along its row of the table.

    Without a table, its row is page r of a paged cache, or the whole of a flat one. None counts as zeros.
    """

    number: int
    page_table: torch.Tensor | None
    ends: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    queries_each: int = 1  # without `cu_seqlens`
    starts: torch.Tensor | None = None
    appended: int = 0

    def capacity(self, keys: Stored) -> int:
        """The positions in a row."""
        if not keys.paged:
            return keys.cache.shape[0]
        return keys.cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


def check_indices(name: str, indices: torch.Tensor | None, q: torch.Tensor, *shape: int | str) -> None:
    check_tensor(name, indices, shape, dtypes=INDEX_DTYPES, device=q.device)


def check_limits(q: torch.Tensor, keys: Stored, requests: Requests) -> Requests:
    check_sizes("q", [q.shape[0]])
    check_sizes("k_cache" if requests.page_table is None else "page_table, in positions,", [requests.capacity(keys)])
    return requests


def check_requests(
    q: torch.Tensor, keys: Stored, page_table: torch.Tensor, context_lens: torch.Tensor, cu_seqlens: torch.Tensor | None
) -> Requests:
    """Those of a call of `paged_attention`."""
    check_indices("context_lens", context_lens, q, q.shape[0] if cu_seqlens is None else "requests")
    number = context_lens.shape[0]
    if cu_seqlens is not None:
        check_indices("cu_seqlens", cu_seqlens, q, number + 1)
    check_indices("page_table", page_table, q, "requests", "pages")
    if page_table.shape[0] < number:
        raise ValueError(f"page_table must have a row for each of the {number} requests, got {page_table.shape[0]}")
    return check_limits(q, keys, Requests(number, page_table, context_lens, cu_seqlens))
