"""Drop-in replacements for SGLang's causal conv1d kernels, in `sglang.kernels.ops.mamba.causal_conv1d_triton`.

They have the names and argument order of those Triton kernels. They can also replace SGLang's CUDA wrapper, if the
caller passes the arguments after `bias` by name, uses the returned tensor, and keeps states of `width - 1` columns.
Tokens, states, weights and biases are float16, bfloat16 or float32, and indices are int32 or int64.

- Results are new tensors; `x` is never overwritten. A call that updates states has no gradient.
- Only the first `width - 1` columns of a state are used, unless `num_accept_tokens` or `cache_seqlens` is given.
- A sequence is skipped, and gives zeros, if its slot is `pad_slot_id`, negative or past the end. If no slots are given,
  sequence i has slot i, and `pad_slot_id` does not apply.
- SGLang rounds each product to the dtype of `x`. These functions compute in float32, so the last bits can differ.
"""

from typing import Any

import torch

from .._engines import decode_op, prefill_op
from .._runtime.checks import check_cu_seqlens
from .._varlen_conv1d import varlen_conv1d
from . import causal_conv1d
from ._options import activation_name, checked_skip_slot, packed_tokens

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
    """Convolve a prefill batch, and update each sequence's state in place.

    Args:
        x: `[dim, tokens]` with `query_start_loc`, or `[batch, dim, seqlen]` without.
        weight: `[dim, width]`, with a width of 1 to 64, or of 1 to 16 without `conv_states`.
        bias: `[dim]`.
        conv_states: `[slots, dim, state_len]`, with `state_len >= width - 1`. If it is None, no states are kept, and
            the result has the gradients of `conv1d_varlen_states.varlen_conv1d`. `cache_indices`, `has_initial_state`
            and `output_split_size` are then refused.
        query_start_loc: `[sequences + 1]`, running totals of the sequences' lengths.
        seq_lens_cpu: ignored.
        cache_indices: `[sequences]`, each sequence's slot.
        has_initial_state: `[sequences]`, bool. Whether each sequence continues from its state. By default none does.
        activation: `"silu"`, `"swish"` or True for SiLU; None or False for no activation.
        pad_slot_id: a slot to treat as padding, or None.
        validate_data: ignored. The arguments are always checked.
        block_table: a tensor of any shape and dtype. It is ignored.
        output_split_size: if not 0, the result's channels are split into groups of this size. It must divide `dim`, and
            `x` must be `[dim, tokens]`.
        metadata: ignored.

    Returns:
        The convolution, with the shape and dtype of `x`. With an `output_split_size` of s, its shape is
            `[dim // s, tokens, s]`.
    """
    activation = activation_name(activation)
    is_batch = query_start_loc is None and getattr(x, "ndim", None) == 3
    tokens = x if is_batch else packed_tokens(x, query_start_loc)
    if conv_states is None:
        if cache_indices is not None or has_initial_state is not None or output_split_size:
            raise ValueError("conv_states must be given with cache_indices, has_initial_state or output_split_size")
        if query_start_loc is None:
            return causal_conv1d.causal_conv1d_fn(x, weight, bias, activation=activation)
        check_cu_seqlens("query_start_loc", query_start_loc, x.device, unit="sequences")
        return varlen_conv1d(tokens, query_start_loc, weight, bias, activation=activation).T
    out = prefill_op(
        tokens, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation,
        checked_skip_slot("pad_slot_id", pad_slot_id, cache_indices), output_split_size, "auto",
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
    """Convolve a decode batch, or a chain or tree of draft tokens, and update each sequence's state in place.

    For a tree, pass all three `retrieve_*` tensors; a call with only some of them is refused. The filter then reads
    each token's ancestors instead of the tokens before it. A tree has at most 256 tokens. Only links to later tokens
    count, and a token that nothing links to is a child of token 0.

    Args:
        x: `[batch, dim]` or `[batch, dim, seqlen]`, the new tokens.
        conv_state: `[slots, dim, state_len]`, with `state_len >= width - 1`.
        weight: `[dim, width]`, with a width of 1 to 64.
        bias: `[dim]`.
        activation: `"silu"`, `"swish"` or True for SiLU; None or False for no activation.
        cache_seqlens: `[batch]`. It makes the state a ring buffer, as in `compat.causal_conv1d.causal_conv1d_update`.
            It cannot be combined with `num_accept_tokens` or a tree.
        conv_state_indices: `[batch]`, each sequence's slot.
        num_accept_tokens: `[batch]`, like `accepted` in `conv1d_varlen_states.causal_conv1d`. `state_len` must then be
            at least `width - 2 + seqlen`.
        intermediate_conv_window: `[rows, steps, dim, width - 1]` with `steps >= seqlen`, to hold the state after each
            token.
        intermediate_state_indices: `[batch]`, each sequence's row of `intermediate_conv_window`. By default, sequence i
            has row i. A row that is negative or past the end is not written.
        retrieve_next_token: `[batch, seqlen]`, each token's first child.
        retrieve_next_sibling: `[batch, seqlen]`, each token's next sibling.
        retrieve_parent_token: `[batch, seqlen]`, to hold each token's parent.
        pad_slot_id: a slot to treat as padding, or None.
        metadata: ignored.
        validate_data: ignored. The arguments are always checked.

    Returns:
        The convolution, with the shape and dtype of `x`.
    """
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation_name(activation), conv_state_indices,
        checked_skip_slot("pad_slot_id", pad_slot_id, conv_state_indices), cache_seqlens, num_accept_tokens, None, 0,
        intermediate_conv_window, intermediate_state_indices, retrieve_next_token, retrieve_next_sibling,
        retrieve_parent_token, "sglang", None, "auto",
    )  # fmt: skip
    return result
