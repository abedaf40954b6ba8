"""The prefill and decode operations behind the drop-ins, which run `causal_conv1d`'s kernel.

Without indices, sequence i has slot i. `causal_conv1d` reads a state's last `width - 1` columns, whereas vLLM and
SGLang read and write only its first `width - 1`.
"""

from typing import Annotated

import torch

from ._checks import (
    TokenTensor,
    check_filter,
    check_per_sequence,
    check_pool,
    check_room_for_drafts,
    history_len,
    result_like,
)
from ._pool import USE_VARLEN_CONV1D
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_int, check_tensor, check_writable
from ._runtime.operation import operation
from ._runtime.parameters import WRITTEN, Batched, Free, Table, WrittenCache
from ._runtime.plan import Result
from ._runtime.sizes import minimum

MAX_TREE_TOKENS = 256  # a program holds every token's parent


def count_sequences(x: torch.Tensor, query_start_loc: torch.Tensor | None, slots: torch.Tensor | None = None) -> int:
    """vLLM's decode takes the number of packed sequences from its `slots`, which may be fewer."""
    if query_start_loc is None:
        return x.shape[0]
    return query_start_loc.shape[0] - 1 if slots is None else minimum(query_start_loc.shape[0] - 1, slots.shape[0])


def _check_slots(name: str, slots: torch.Tensor | None, pool_name: str, pool: torch.Tensor, sequences: int) -> None:
    check_per_sequence(name, slots, sequences, pool.device)
    if slots is None and pool.shape[0] < sequences:
        raise ValueError(f"without {name}, {pool_name} must have {sequences} slots or more, got {pool.shape[0]}")


@operation(outs=0, for_gradient=USE_VARLEN_CONV1D)
def prefill_op(
    x: TokenTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: WrittenCache,
    query_start_loc: Batched | None,
    cache_indices: Batched | None,
    has_initial_state: Batched | None,
    activation: str | None,
    skip_slot: int | None,
    output_split_size: int,
) -> Result:
    """`x` is `[tokens, dim]` with `query_start_loc`, and `[batch, dim, seqlen]` without."""
    check_tensor("x", x, ["batch", "dim", "seqlen"] if query_start_loc is None else ["tokens", "dim"])
    check_filter(x, weight, bias, activation)
    check_pool("conv_states", conv_states, x, history_len(weight))
    if query_start_loc is not None:
        check_cu_seqlens("query_start_loc", query_start_loc, x.device, unit="sequences")
    sequences = count_sequences(x, query_start_loc)
    _check_slots("cache_indices", cache_indices, "conv_states", conv_states, sequences)
    check_per_sequence("has_initial_state", has_initial_state, sequences, x.device, [torch.bool])
    check_int("output_split_size", output_split_size, 0)
    if not output_split_size:
        return result_like("out", x)
    if x.ndim != 2 or x.shape[1] % output_split_size:
        raise ValueError(f"output_split_size must divide the dim of a 2-D x, got {output_split_size}")
    return Result("out", (x.shape[1] // output_split_size, x.shape[0], output_split_size), x.dtype)


def _check_windows(windows: torch.Tensor, x: torch.Tensor, history: int, seqlen: int, is_tree: bool) -> None:
    name = "intermediate_conv_window"
    check_tensor(name, windows, ["rows", "steps", x.shape[1], history], dtypes=FLOAT_DTYPES, device=x.device)
    if windows.shape[1] < seqlen:
        raise ValueError(f"{name} must have a step for each of {seqlen} tokens, got {windows.shape[1]}")
    # For a chain of drafts, SGLang lets each window share its columns with the next, which holds the same tokens.
    rows, steps, dim, _ = windows.shape
    shares_columns = not is_tree and windows.stride(1) == windows.stride(3)
    check_writable(name, windows, (rows, steps + history - 1, dim, min(history, 1)) if shares_columns else None)


@operation(in_place="x", for_gradient=USE_VARLEN_CONV1D)
def decode_op(
    x: TokenTensor,
    conv_state: WrittenCache,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    conv_state_indices: Batched | None,
    skip_slot: int | None,
    cache_seqlens: Batched | None,
    accepted: Batched | None,
    query_start_loc: Batched | None,
    max_query_len: Annotated[int, Free()],
    intermediate_conv_window: WrittenCache | None,
    intermediate_state_indices: Batched | None,
    retrieve_next_token: Table | None,
    retrieve_next_sibling: Table | None,
    retrieve_parent_token: Annotated[Table, WRITTEN] | None,
    project: str,
) -> Result:
    """`x` is `[tokens, dim]` with `query_start_loc`, and `[batch, dim]` or `[batch, dim, seqlen]` without.

    `project` is the drop-in's module. `"causal_conv1d"` shifts the whole state. A skipped sequence's result is zeros,
    except where `"vllm"` can work in place: with one dtype for `x` and the state, it is left as it is.
    """
    if query_start_loc is None:
        check_tensor("x", x, ["batch", "dim"], ["batch", "dim", "seqlen"])
        seqlen = x.shape[2] if x.ndim == 3 else 1
    else:
        check_tensor("x", x, ["tokens", "dim"])
        check_cu_seqlens("query_start_loc", query_start_loc, x.device, unit="sequences")
        check_int("max_query_len", max_query_len, 0)
        check_per_sequence("conv_state_indices", conv_state_indices, 0, x.device)
        seqlen = max_query_len
    check_filter(x, weight, bias, activation)
    sequences, history = count_sequences(x, query_start_loc, conv_state_indices), history_len(weight)
    check_pool("conv_state", conv_state, x, history)
    _check_slots("conv_state_indices", conv_state_indices, "conv_state", conv_state, sequences)
    check_per_sequence("cache_seqlens", cache_seqlens, sequences, x.device)
    accepted_name = "num_accept_tokens" if project == "sglang" else "num_accepted_tokens"
    check_per_sequence(accepted_name, accepted, sequences, x.device)
    if accepted is not None:
        check_room_for_drafts("conv_state", conv_state, history, seqlen)

    is_tree = retrieve_next_token is not None
    if cache_seqlens is not None and (accepted is not None or is_tree):
        raise ValueError(f"cache_seqlens must be None with {accepted_name} or retrieve_next_token, got a tensor")
    check_per_sequence("intermediate_state_indices", intermediate_state_indices, 0, x.device)
    if intermediate_conv_window is not None:
        _check_windows(intermediate_conv_window, x, history, seqlen, is_tree)
        name = "intermediate_state_indices"
        _check_slots(name, intermediate_state_indices, "intermediate_conv_window", intermediate_conv_window, sequences)
    if is_tree or retrieve_next_sibling is not None or retrieve_parent_token is not None:
        links = {"next_token": retrieve_next_token, "next_sibling": retrieve_next_sibling}
        for link, table in (links | {"parent_token": retrieve_parent_token}).items():
            check_tensor(f"retrieve_{link}", table, ["batch", seqlen], dtypes=INDEX_DTYPES, device=x.device)
            assert table is not None
            if table.shape[0] < sequences:
                raise ValueError(f"retrieve_{link} must have {sequences} rows or more, got {table.shape[0]}")
        assert retrieve_parent_token is not None
        check_writable("retrieve_parent_token", retrieve_parent_token)
        if seqlen > MAX_TREE_TOKENS:
            raise ValueError(f"x must have a seqlen of at most {MAX_TREE_TOKENS} for a draft tree, got {seqlen}")
    return result_like("out", x) if x.ndim == 3 else Result("out", tuple(x.shape), x.dtype)
