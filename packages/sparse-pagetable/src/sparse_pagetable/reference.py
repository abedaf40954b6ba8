"""Each operation in plain PyTorch. This is the `torch` back end."""

from typing import Any

import torch

from ._checks import check_compact, check_lookup
from ._runtime.checks import INT32_MAX, check_out
from ._runtime.torch_functions import deliver, deliver_pair, find_owners, find_pages

__all__ = ["compact", "lookup"]


def lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `sparse_pagetable.lookup`."""
    results = check_lookup(page_table, indices, cu_seqlens, rows, lengths, page_size, page_stride)
    check_out(out, results, page_table.device)
    if cu_seqlens is not None:
        rows, _ = find_owners(cu_seqlens, len(indices))
    elif rows is None:
        rows = torch.arange(len(indices), device=indices.device)

    position = indices.long()
    page = find_pages(page_table, rows.long()[:, None], position, page_size)
    slot = page * (page_stride or page_size) + position % page_size
    real = (page >= 0) & (page <= INT32_MAX) & (slot <= INT32_MAX)  # a larger page could wrap around int64
    if lengths is not None:
        real &= position < lengths[:, None]
    return deliver(torch.where(real, slot, -1).to(torch.int32).contiguous(), out)


def compact(slots: torch.Tensor, *, out: Any = None) -> Any:
    """See `sparse_pagetable.compact`."""
    check_out(out, check_compact(slots), slots.device)
    valid_first = (slots < 0).argsort(dim=1, stable=True)
    compacted = slots.gather(1, valid_first).clamp(min=-1).contiguous()
    return deliver_pair((compacted, (slots >= 0).sum(1, dtype=torch.int32)), out)
