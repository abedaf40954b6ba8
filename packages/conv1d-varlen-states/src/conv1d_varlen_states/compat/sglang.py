"""SGLang's `kernels.ops.mamba.causal_conv1d_triton`, with its parameter names.

Results are new tensors. Without drafts, only a state's first `width - 1` columns are used. A sequence whose slot is
`pad_slot_id`, negative or past the end gives zeros.
Arguments are always checked, whatever `validate_data` says.
"""

from typing import Any

import torch

from .._engines import check_starts, decode_op, prefill_op
from .._varlen_conv1d import varlen_conv1d
from . import causal_conv1d
from ._options import activation_name, packed_tokens, slot_to_skip

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    conv_states: torch.Tensor | None = None,
    query_start_loc: torch.Tensor | None = None,
    seq_lens_cpu: Any = None,
    cache_indices: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: torch.Tensor | None = None,
    output_split_size: int = 0,
    metadata: Any = None,
) -> Any:
    """`causal_conv1d` of `x` `[dim, tokens]` with `query_start_loc`, or of `[batch, dim, seqlen]` without.

    With an `output_split_size` of s, the result is `[dim // s, tokens, s]`. `seq_lens_cpu`, `block_table` and
    `metadata` only lay out SGLang's grid, and are not needed.
    """
    activation = activation_name(activation)
    is_batch = query_start_loc is None and getattr(x, "ndim", None) == 3
    tokens = x if is_batch else packed_tokens(x, query_start_loc)
    if conv_states is None:
        if cache_indices is not None or has_initial_state is not None or output_split_size:
            raise ValueError("conv_states must be given with cache_indices, has_initial_state or output_split_size")
        if query_start_loc is None:
            return causal_conv1d.causal_conv1d_fn(x, weight, bias, activation=activation)
        check_starts(query_start_loc, x.device)
        return varlen_conv1d(tokens, query_start_loc, weight, bias, activation=activation).T
    out = prefill_op(
        tokens, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation,
        slot_to_skip("pad_slot_id", pad_slot_id, cache_indices), output_split_size, "auto",
    )  # fmt: skip
    return out if out.ndim == 3 else out.T


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: torch.Tensor | None = None,
    conv_state_indices: torch.Tensor | None = None,
    num_accept_tokens: torch.Tensor | None = None,
    intermediate_conv_window: torch.Tensor | None = None,
    intermediate_state_indices: torch.Tensor | None = None,
    retrieve_next_token: torch.Tensor | None = None,
    retrieve_next_sibling: torch.Tensor | None = None,
    retrieve_parent_token: torch.Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: Any = None,
    validate_data: bool = False,
) -> torch.Tensor:
    """`causal_conv1d` of `x` `[batch, dim]` or `[batch, dim, seqlen]`.

    Args:
        x: the tokens.
        conv_state: `[slots, dim, state_len]`.
        weight: `[dim, width]`.
        bias: `[dim]`.
        activation: None or False; or True, `"silu"` or `"swish"`.
        cache_seqlens: makes the state a ring, as in `compat.causal_conv1d`. It excludes the accepted tokens and a tree.
        conv_state_indices: `[batch]` slots.
        num_accept_tokens: `causal_conv1d`'s `accepted`.
        intermediate_conv_window: `[rows, steps, dim, width - 1]`, which gets the state after each token.
        intermediate_state_indices: `[batch]`, each sequence's row there. One that does not exist is not written.
        retrieve_next_token: `[batch, seqlen]`, each token's first child, for a seqlen of at most 256. The filter then
            reads a token's ancestors. Only links to later tokens count, and a token with no link to it is a child of
            token 0.
        retrieve_next_sibling: `[batch, seqlen]`, each token's next sibling.
        retrieve_parent_token: `[batch, seqlen]`, which gets each token's parent. A tree needs all three.
        pad_slot_id: one more slot whose sequence is skipped.
        metadata: not needed.
        validate_data: not needed.
    """
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation_name(activation), conv_state_indices,
        slot_to_skip("pad_slot_id", pad_slot_id, conv_state_indices), cache_seqlens, num_accept_tokens, None, 0,
        intermediate_conv_window, intermediate_state_indices, retrieve_next_token, retrieve_next_sibling,
        retrieve_parent_token, "sglang", None, "auto",
    )  # fmt: skip
    return result
