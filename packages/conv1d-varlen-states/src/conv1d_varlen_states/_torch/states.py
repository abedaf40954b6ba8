"""Reading and writing the states in a pool."""

import torch

from .._runtime.torch_functions import bits, find_owners, real_slots, request_spans


def state_columns(cu_seqlens: torch.Tensor, tokens: int, state_len: int) -> tuple[torch.Tensor, ...]:
    """For each `[sequence, column]` of the last states: its position, its token, and whether the sequence is in `x`."""
    start, end, in_order = (part[:, None] for part in request_spans(cu_seqlens, tokens))
    token = end - state_len + torch.arange(state_len, device=end.device)
    return token - start, token, in_order


def last_columns(
    x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int, initial_states: torch.Tensor | None
) -> torch.Tensor:
    position, token, in_order = state_columns(cu_seqlens, len(x), state_len)
    columns, from_x = x.new_zeros(len(token), state_len, x.shape[1]), in_order & (position >= 0)
    columns = columns.index_put((from_x,), x[token[from_x]])
    if initial_states is not None:
        sequence, step = (in_order & (position < 0)).nonzero(as_tuple=True)
        columns = columns.index_put((sequence, step), initial_states[sequence, :, position[sequence, step]])
    return columns.mT


def read_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    cu_seqlens: torch.Tensor,
    tokens: int,
    has_initial_state: bool | torch.Tensor,
    skip_slot: int | None,
    source_slots: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    history: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The state before each sequence, which with drafts is only its `history`, and whether the sequence is served."""
    start, end, in_order = request_spans(cu_seqlens, tokens)
    slots, sources = (each[: len(start)].long() for each in (slots, slots if source_slots is None else source_slots))
    served = in_order & (start < end) & real_slots(slots, len(pool), skip_slot)
    continued = has_initial_state if isinstance(has_initial_state, bool) else has_initial_state[: len(start)]
    continued = real_slots(sources, len(pool), skip_slot) & continued
    states = pool.new_empty(len(start), *pool.shape[1:])
    bits(states).zero_()[continued] = bits(pool)[sources[continued]]
    if accepted is None:
        return states, served
    room, accepted = pool.shape[2] - history + 1, torch.where(continued, accepted[: len(start)].long(), 1)
    served &= (end - start <= room) & (accepted >= 1) & (accepted <= room)
    columns = accepted.clamp(1, room)[:, None, None] - 1 + torch.arange(history, device=pool.device)
    return states.gather(2, columns.expand(-1, pool.shape[1], -1)), served


def find_served(cu_seqlens: torch.Tensor, tokens: int, served: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's sequence, or -1 if that is not served, and its position."""
    sequence, position = find_owners(cu_seqlens, tokens)
    return torch.where(torch.cat([served, served.new_zeros(1)])[sequence], sequence, -1), position


def write_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    old: torch.Tensor,
    served: torch.Tensor,
    drafts: bool = False,
) -> None:
    """`x` has the pool's dtype. `old` and `served` are from `read_states`."""
    slots = slots[: len(served)].long()
    if not drafts:
        bits(pool)[slots[served]] = last_columns(bits(x), cu_seqlens, pool.shape[2], bits(old))[served]
        return
    pool[slots[served], :, : max(old.shape[2] - 1, 0)] = old[served, :, 1:]
    sequence, position = find_served(cu_seqlens, len(x), served)
    column = old.shape[2] - 1 + position
    kept = (sequence >= 0) & (column >= 0)
    pool[slots[sequence[kept]], :, column[kept]] = x[kept]
