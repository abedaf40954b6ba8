"""The package's functions in plain PyTorch, which `backend="torch"` runs."""

from typing import Any

import torch

from ._compact import compact_op, lookup_compact_op
from ._engine_topk import cu_seqlens_unless_decode, engine_topk_op
from ._expand_groups import expand_groups_op
from ._lookup import lookup_op, workspace_lookup_op
from ._runtime.checks import INT32_MAX
from ._runtime.torch_functions import deliver, deliver_pair, find_pages, find_rows, longest
from ._topk import topk_op, topk_slots_op

__all__ = ["compact", "expand_groups", "lookup", "topk", "topk_slots"]


@lookup_op.reference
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
    row, position = find_rows(len(indices), cu_seqlens, rows, indices.device), indices.long()
    page = find_pages(page_table, row[:, None], position, page_size)
    slot = page * (page_stride or page_size) + position % page_size
    real = (page >= 0) & (page <= INT32_MAX) & (slot <= INT32_MAX)  # a larger page could wrap around int64
    if lengths is not None:
        real &= position < lengths[:, None]
    return deliver(torch.where(real, slot, -1).to(torch.int32).contiguous(), out)


def _shifted(positions: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Each row's positions plus its offset. It is -1 for padding, and where the sum is negative or past int32."""
    slots = positions.long() + offsets[:, None]
    return torch.where((positions >= 0) & (slots >= 0) & (slots <= INT32_MAX), slots, -1).to(torch.int32)


@workspace_lookup_op.reference
def _workspace_lookup(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    workspace_requests: torch.Tensor | None,
    workspace_starts: torch.Tensor | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    slots = lookup(page_table, indices, page_size=page_size, page_stride=page_stride, rows=rows)
    if workspace_requests is not None and workspace_starts is not None:
        request, unknown = workspace_requests.long(), len(workspace_starts)
        start = torch.nn.functional.pad(workspace_starts, (0, 1))[request.clamp(0, unknown)]
        listed = (request < unknown)[:, None] & (indices // page_size < page_table.shape[1])
        slots = torch.where(request[:, None] < 0, slots, _shifted(torch.where(listed, indices, -1), start))
    return deliver(slots.contiguous(), out)


@compact_op.reference
def compact(slots: torch.Tensor, *, out: Any = None) -> Any:
    """See `sparse_pagetable.compact`."""
    valid_first = (slots < 0).argsort(dim=1, stable=True)
    compacted = slots.gather(1, valid_first).clamp(min=-1).contiguous()
    return deliver_pair((compacted, (slots >= 0).sum(1, dtype=torch.int32)), out)


@lookup_compact_op.reference
def _lookup_compact(
    page_table: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor,
    page_size: int,
    page_stride: int | None,
    workspace_requests: torch.Tensor | None,
    workspace_starts: torch.Tensor | None,
    out: Any = None,
) -> Any:
    slots = _workspace_lookup(page_table, indices, rows, page_size, page_stride, workspace_requests, workspace_starts)
    return compact(slots, out=out)


@expand_groups_op.reference
def expand_groups(
    groups: torch.Tensor, lengths: torch.Tensor, group_size: int, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """See `sparse_pagetable.expand_groups`."""
    length, member = lengths.long().clamp(0, INT32_MAX)[:, None], torch.arange(group_size, device=groups.device)
    complete = length // group_size
    valid = (groups >= 0) & (groups < complete)
    chosen = torch.where(valid[..., None], groups.long()[..., None] * group_size + member, -1)
    tail = complete * group_size + member[:-1]
    positions, _ = compact(torch.cat([chosen.flatten(1), torch.where(tail < length, tail, -1)], dim=1))
    return deliver(positions.to(torch.int32), out)


def _windows(
    scores: torch.Tensor, starts: torch.Tensor | None, lengths: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's scores by position, and which of them its query sees."""
    width = scores.shape[1]
    position = torch.arange(longest(lengths, width), device=scores.device)
    seen = position < (width if lengths is None else lengths[:, None])
    if starts is None:
        return scores[:, : len(position)], seen
    column = torch.where(starts < 0, width, starts.clamp(max=width))[:, None] + position
    return scores.gather(1, column.clamp(max=width - 1)), seen & (column < width)


def _best(scores: torch.Tensor, eligible: torch.Tensor, k: int) -> torch.Tensor:
    """The positions of each row's k largest eligible scores, in order, then -1."""
    width = scores.shape[1]
    # Adding zero makes -0.0 into 0.0, and a stable sort leaves ties in order of position.
    ranked = torch.where(eligible, scores + 0.0, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
    chosen = torch.where(eligible.gather(1, ranked), ranked, width).sort(1).values
    positions = torch.full((len(scores), k), -1, dtype=torch.int32, device=scores.device)
    positions[:, :width] = torch.where(chosen < width, chosen, -1)
    return positions


@topk_op.reference
def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `sparse_pagetable.topk`."""
    scores, seen = _windows(scores, starts, lengths)
    return deliver(_best(scores, seen & (scores > -torch.inf), k), out)


@topk_slots_op.reference
def topk_slots(
    scores: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `sparse_pagetable.topk_slots`."""
    positions = topk(scores, k, starts=starts, lengths=lengths)
    return lookup(
        page_table, positions, page_size=page_size, page_stride=page_stride, cu_seqlens=cu_seqlens, rows=rows, out=out
    )


@engine_topk_op.reference
def _engine_topk(
    scores: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    lengths: torch.Tensor,
    lengths_are_ends: bool,
    next_n: int,
    offsets: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    positions: torch.Tensor | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    query = torch.arange(len(scores), device=scores.device)
    lengths = lengths[query // next_n].clamp(min=0) - (next_n - 1 - query % next_n)
    if lengths_are_ends and starts is not None:
        lengths = lengths.clamp(min=0) - starts.clamp(min=0)
    scores, seen = _windows(scores, starts, lengths)
    # A sort takes NaN to be the largest, but on a GPU only if its sign is clear.
    chosen = _best(torch.where(scores.isnan(), torch.nan, scores), seen, k)
    deliver(chosen, positions)
    if page_table is None:
        return deliver(chosen if offsets is None else _shifted(chosen, offsets), out)
    cu_seqlens = cu_seqlens_unless_decode(cu_seqlens, starts, len(scores))
    return lookup(page_table, chosen, page_size=page_size, cu_seqlens=cu_seqlens, rows=rows, out=out)
