"""The references of the engines' two calls."""

import torch

from .._engines import count_sequences, decode_op, prefill_op
from .._runtime.torch_functions import real_slots
from .states import find_served, read_states, write_states
from .taps import convolve, find_sources, list_inputs, pack, positions_read, shaped_like


def _or_in_order(indices: torch.Tensor | None, cu_seqlens: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(cu_seqlens) - 1, device=cu_seqlens.device) if indices is None else indices.long()


@prefill_op.reference
def prefill(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor | None,
    cache_indices: torch.Tensor | None,
    has_initial_state: torch.Tensor | None,
    activation: str | None,
    skip_slot: int | None,
    output_split_size: int,
) -> torch.Tensor:
    tokens, cu_seqlens = pack(x) if query_start_loc is None else (x, query_start_loc)
    pool, slots = conv_states[..., : weight.shape[1] - 1], _or_in_order(cache_indices, cu_seqlens)
    tokens, continued = tokens.to(pool.dtype), False if has_initial_state is None else has_initial_state
    old, served = read_states(pool, slots, cu_seqlens, len(tokens), continued, skip_slot)
    sequence, position = find_served(cu_seqlens, len(tokens), served)
    sources = find_sources(sequence, position, positions_read(position, weight.shape[1]), old)
    result = convolve(list_inputs(tokens, old), sources, weight, bias, activation)
    write_states(pool, slots, tokens, cu_seqlens, old, served)
    if not output_split_size:
        return shaped_like(result, x)
    planes = result.view(len(x), x.shape[1] // output_split_size, output_split_size).transpose(0, 1)
    return x.new_empty(planes.shape).copy_(planes)


def _find_parents(children: torch.Tensor, siblings: torch.Tensor) -> torch.Tensor:
    parents, nodes = torch.zeros_like(children), torch.arange(children.shape[1], device=children.device)
    for node in range(len(nodes)):
        parents = torch.where((nodes > node) & (nodes == children[:, node, None]), node, parents)
        parents = torch.where((nodes > node) & (nodes == siblings[:, node, None]), parents[:, node, None], parents)
    return parents


def _ancestors(parents: torch.Tensor, position: torch.Tensor, width: int) -> torch.Tensor:
    """The position that each tap reads. Above the root, position 0, lies the state."""
    read = [position.view(parents.shape)]
    for _ in range(width - 1):
        read.insert(0, torch.where(read[0] > 0, parents.gather(1, read[0].clamp(min=0)), read[0] - 1))
    return torch.stack(read).flatten(1)


@decode_op.reference
def decode(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    conv_state_indices: torch.Tensor | None,
    skip_slot: int | None,
    cache_seqlens: torch.Tensor | None,
    accepted: torch.Tensor | None,
    query_start_loc: torch.Tensor | None,
    max_query_len: int,
    intermediate_conv_window: torch.Tensor | None,
    intermediate_state_indices: torch.Tensor | None,
    retrieve_next_token: torch.Tensor | None,
    retrieve_next_sibling: torch.Tensor,
    retrieve_parent_token: torch.Tensor,
    project: str,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    sequences, width = count_sequences(x, query_start_loc, conv_state_indices), weight.shape[1]
    if query_start_loc is None:
        tokens, cu_seqlens = pack(x if x.ndim == 3 else x[..., None])
    else:
        tokens, cu_seqlens = x, query_start_loc[: sequences + 1]
    uses_all_columns = project == "causal_conv1d" or cache_seqlens is not None or accepted is not None
    pool, slots = (
        conv_state if uses_all_columns else conv_state[..., : width - 1],
        _or_in_order(conv_state_indices, cu_seqlens),
    )
    tokens, state_len = tokens.to(pool.dtype), pool.shape[2]
    old, served = read_states(pool, slots, cu_seqlens, len(tokens), True, skip_slot, None, accepted, width - 1)
    if cache_seqlens is not None:  # unroll the ring, so that its oldest column is first
        ring = cache_seqlens[:sequences, None, None].long() % max(state_len, 1) + torch.arange(
            state_len, device=x.device
        )
        old = old.gather(2, (ring % max(state_len, 1)).expand(old.shape))

    sequence, position = find_served(cu_seqlens, len(tokens), served)
    read = positions_read(position, width)
    if retrieve_next_token is not None:
        parents = _find_parents(retrieve_next_token[:sequences].long(), retrieve_next_sibling[:sequences])
        retrieve_parent_token[:sequences][served] = parents[served].to(retrieve_parent_token.dtype)
        read = _ancestors(parents, position, width)
    inputs, sources = list_inputs(tokens, old), find_sources(sequence, position, read, old)
    result = convolve(inputs, sources, weight, bias, activation)

    if (windows := intermediate_conv_window) is not None:
        rows = _or_in_order(intermediate_state_indices, cu_seqlens)[sequence]
        kept = (sequence >= 0) & real_slots(rows, len(windows))
        windows[rows[kept], position[kept]] = inputs[sources[1:, kept]].permute(1, 2, 0).to(windows.dtype)
    write_states(pool, slots, tokens, cu_seqlens, old, served, drafts=accepted is not None)
    if cache_seqlens is not None and state_len:  # roll it up again, from its new oldest column
        columns = ((ring + cu_seqlens.diff()[:, None, None]) % state_len).expand(old.shape)[served]
        states = pool[slots[:sequences][served]]
        pool[slots[:sequences][served]] = states.scatter(2, columns, states)

    result = shaped_like(result, x) if x.ndim == 3 else result.to(x.dtype)
    if out is None:
        return result
    written = (sequence >= 0) | (project != "vllm" or x.dtype != pool.dtype)
    return out.copy_(result.where(written[:, None] if x.ndim == 2 else written.view(len(x), 1, x.shape[2]), out))
