"""The plans of the engines' two calls."""

import torch

from .._engines import count_sequences, decode_op, prefill_op
from .._runtime.device_functions import indices_group
from .._runtime.plan import Launch
from .causal_conv1d import launch_with_pool
from .draft_tree import launch_draft_tree
from .filter import filter_group
from .pool import pool_group
from .tokens import planes_group, sequences_group, tokens_group
from .windows import windows_group


@prefill_op.plan
def plan_prefill(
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
    out: torch.Tensor,
) -> Launch:
    packed, conv = query_start_loc is not None, filter_group(weight, bias, activation)
    tokens = tokens_group(x, packed)
    return launch_with_pool(
        sequences_group(x, query_start_loc, pool=conv_states, slots=cache_indices, skip_slot=skip_slot),
        pool_group(conv_states, tokens, False if has_initial_state is None else has_initial_state, kept=conv.HISTORY),
        tokens,
        conv,
        planes_group(out) if output_split_size else tokens_group(out, packed),
    )


@decode_op.plan
def plan_decode(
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
    out: torch.Tensor,
) -> Launch:
    packed, conv = query_start_loc is not None, filter_group(weight, bias, activation)
    tokens, results = tokens_group(x, packed), tokens_group(out, packed)
    sequences = sequences_group(x, query_start_loc, pool=conv_state, slots=conv_state_indices, skip_slot=skip_slot)
    sequences = sequences._replace(total=count_sequences(x, query_start_loc, conv_state_indices))
    kept = None if project == "causal_conv1d" or cache_seqlens is not None else conv.HISTORY
    ring_positions = cache_seqlens if conv_state.shape[2] else None
    pool = pool_group(conv_state, tokens, True, kept=kept, accepted=accepted, ring_positions=ring_positions)
    windows, window_rows = windows_group(intermediate_conv_window), indices_group(intermediate_state_indices)
    if retrieve_next_token is not None:
        links = retrieve_next_token, retrieve_next_sibling, retrieve_parent_token
        return launch_draft_tree(sequences, pool, tokens, conv, results, windows, window_rows, *links)
    longest = max_query_len if packed else sequences.tokens
    zeros = project != "vllm" or x.dtype != conv_state.dtype
    return launch_with_pool(
        sequences, pool, tokens, conv, results, longest=longest, zeros=zeros, windows=windows, window_rows=window_rows
    )
