"""PyTorch functions that the references of several packages call."""

from typing import Any

import torch

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, because indexing is not implemented for every dtype."""
    return tensor.view(_INTEGER_OF_SIZE.get(tensor.element_size(), tensor.dtype))


def longest(lengths: torch.Tensor | None, width: int) -> int:
    """How many of `width` positions any query sees. Traced and captured code cannot ask, and takes them all."""
    if lengths is None or not lengths.numel() or lengths.is_meta or torch.compiler.is_compiling():
        return width
    capturing = lengths.is_cuda and torch.cuda.is_current_stream_capturing()
    return width if capturing else min(max(int(lengths.max()), 0), width)


def real_slots(slots: torch.Tensor, num_slots: int, skip_slot: int | None = None) -> torch.Tensor:
    """Which of the int64 `slots` are not padding."""
    real = (slots >= 0) & (slots < num_slots)
    return real if skip_slot is None else real & (slots != skip_slot)


def in_cache(cache: torch.Tensor, slots: torch.Tensor, paged: bool, skip_slot: int | None = None) -> torch.Tensor:
    """The `real_slots` of a flat or paged cache."""
    return real_slots(slots.long(), cache.shape[: 1 + paged].numel(), skip_slot)


def slot_index(cache: torch.Tensor, slots: torch.Tensor, paged: bool) -> tuple[torch.Tensor, ...]:
    """Where real slots lie in the cache."""
    slots = slots.long()
    return (slots // cache.shape[1], slots % cache.shape[1]) if paged else (slots,)


def read_rows(cache: torch.Tensor, slots: torch.Tensor, paged: bool) -> torch.Tensor:
    """The `bits` of each slot's row, with zeros for padding."""
    real = in_cache(cache, slots, paged)
    rows = bits(cache).new_zeros(*slots.shape, *cache.shape[1 + paged :])
    rows[real] = bits(cache)[slot_index(cache, slots[real], paged)]
    return rows


def request_spans(cu_seqlens: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each request's first packed row, the one past its last, and whether they lie in order within `total`."""
    start, end = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    return start, end, (start >= 0) & (start <= end) & (end <= total)


def find_owners(cu_seqlens: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each packed row, the request that owns it (-1 if none does) and its position there."""
    row = torch.arange(total, device=cu_seqlens.device)
    start, end, in_order = request_spans(cu_seqlens, total)
    if start.numel() == 0:
        return torch.full_like(row, -1), row
    request = (torch.searchsorted(start.contiguous(), row, right=True) - 1).clamp(min=0)
    owned = in_order[request] & (start[request] <= row) & (row < end[request])
    return torch.where(owned, request, -1), row - start[request]


def find_rows(
    queries: int, cu_seqlens: torch.Tensor | None, rows: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    """Each query's row of the page table. It may be out of range."""
    if cu_seqlens is not None:
        return find_owners(cu_seqlens, queries)[0]
    return torch.arange(queries, device=device) if rows is None else rows.long()


def find_pages(page_table: torch.Tensor, row: torch.Tensor, position: torch.Tensor, page_size: int) -> torch.Tensor:
    """The page that holds each position of each table row, or -1 where the table has no such entry."""
    row, column = torch.broadcast_tensors(row, position // page_size)
    listed = (row >= 0) & (row < page_table.shape[0]) & (column >= 0) & (column < page_table.shape[1])
    page = torch.full(row.shape, -1, device=row.device)
    page[listed] = page_table[row[listed], column[listed]].long()
    return page


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Return the result, in `out` if there is one."""
    if out is None:
        return result
    bits(out).copy_(bits(result))
    return out


def deliver_pair(results: tuple[torch.Tensor, torch.Tensor], out: Any) -> Any:
    """Return two results, in `out` if there is one. None in it stands for a result that is not wanted."""
    if out is None:
        return results
    for result, part in zip(results, out, strict=True):
        deliver(result, part)
    return out
