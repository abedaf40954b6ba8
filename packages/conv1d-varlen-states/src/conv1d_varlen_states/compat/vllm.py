"""Drop-in replacements for vLLM's causal conv1d kernels, in `vllm.model_executor.layers.mamba.ops.causal_conv1d`.

They have vLLM's names and parameters. Tokens, states, weights and biases are float16, bfloat16 or float32, and indices
are int32 or int64. There is no gradient.

- Without draft tokens, only the first `width - 1` columns of a state are read and written, as in vLLM.
- A sequence is skipped if its slot is `null_block_id`, negative or past the end. If no slots are given, sequence i has
  slot i, and `null_block_id` does not apply.
- vLLM rounds each product to the dtype of `x`. These functions compute in float32, so the last bits can differ.
"""

from typing import Any

import torch

from .._engines import decode_op, prefill_op
from .._runtime.autograd import wants_gradient
from .._runtime.gradients import refuse_backward
from .._runtime.parameters import tensors_in
from ._options import activation_name, checked_skip_slot, packed_tokens

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _check_width(weight: torch.Tensor) -> None:
    if isinstance(weight, torch.Tensor) and weight.ndim == 2 and not 2 <= weight.shape[1] <= 7:
        raise ValueError(f"weight must have one of vLLM's widths 2 to 7, got {weight.shape[1]}")


def _first_column(indices: torch.Tensor | None) -> torch.Tensor | None:
    """A block table may stand for the slots."""
    return indices[:, 0] if isinstance(indices, torch.Tensor) and indices.ndim == 2 and indices.shape[1] else indices


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor,
    cache_indices: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
) -> torch.Tensor:
    """Convolve a packed prefill batch, and update each sequence's state in place.

    Skipped sequences give zeros, whereas vLLM leaves their results unwritten.

    Args:
        x: `[dim, tokens]`, the packed sequences.
        weight: `[dim, width]`, with a width of 2 to 7.
        bias: `[dim]`, or None.
        conv_states: `[slots, dim, state_len]`, with `state_len >= width - 1`.
        query_start_loc: `[sequences + 1]`, running totals of the sequences' lengths.
        cache_indices: `[sequences]`, each sequence's slot. Or a block table `[sequences, blocks]`, whose first column
            holds the slots.
        has_initial_state: `[sequences]`, bool. Whether each sequence continues from its state. By default none does.
        activation: `"silu"`, `"swish"` or True for SiLU; None or False for no activation.
        pad_slot_id: must be negative or equal to `null_block_id`.
        null_block_id: a slot to treat as padding, or None.
        metadata: ignored.
        validate_data: ignored. The arguments are always checked.

    Returns:
        The convolution, `[dim, tokens]` in the dtype of `x`.
    """
    _check_width(weight)
    skip_slot = checked_skip_slot("null_block_id", null_block_id, cache_indices)
    padding = checked_skip_slot("pad_slot_id", pad_slot_id, cache_indices)
    if padding is not None and 0 <= padding != skip_slot:
        raise ValueError(f"pad_slot_id must be negative or null_block_id, got {pad_slot_id}")
    return prefill_op(
        packed_tokens(x, query_start_loc), weight, bias, conv_states, query_start_loc, _first_column(cache_indices),
        has_initial_state, activation_name(activation), skip_slot, 0, "auto",
    ).T  # fmt: skip


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    query_start_loc: torch.Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Convolve a decode batch, and update each sequence's state in place. By default, the result overwrites `x`.

    | dtypes of `x` and `conv_state` | without `out`, the result is | a skipped sequence's result is |
    | --- | --- | --- |
    | the same | written to `x`, which must not require grad | not written |
    | different | a new tensor | zeros |

    Args:
        x: `[batch, dim]` or `[batch, dim, seqlen]`; or with `query_start_loc`, `[tokens, dim]`.
        conv_state: `[slots, dim, state_len]`, with `state_len >= width - 1`.
        weight: `[dim, width]`, with a width of 2 to 7.
        bias: `[dim]`.
        activation: `"silu"`, `"swish"` or True for SiLU; None or False for no activation.
        conv_state_indices: `[batch]`, each sequence's slot. Or a block table `[batch, blocks]`, whose first column
            holds the slots. If it has fewer sequences than `query_start_loc`, the others are skipped.
        num_accepted_tokens: `[batch]`, like `accepted` in `conv1d_varlen_states.causal_conv1d`. `state_len` must then
            be at least `width - 2 + seqlen`, where the `seqlen` of a packed `x` is `max_query_len`. A sequence is
            skipped if its tokens, or its number of accepted tokens, do not fit the state.
        query_start_loc: `[batch + 1]`, running totals of the lengths of packed sequences.
        max_query_len: the length of the longest sequence. It is required with `query_start_loc`, and ignored without.
        null_block_id: a slot to treat as padding, or None.
        validate_data: ignored. The arguments are always checked.
        out: `[*x.shape]` in the dtype of `x`, to hold the result. It may be `x` itself.

    Returns:
        The convolution, with the shape and dtype of `x`.
    """
    _check_width(weight)
    if out is None and getattr(x, "dtype", None) == getattr(conv_state, "dtype", None):
        out = x
    if out is x and wants_gradient(x):  # its gradient would pass for that of the result
        raise ValueError("x is overwritten and must not require grad, got a tensor that does: detach it")
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation_name(activation), _first_column(conv_state_indices),
        checked_skip_slot("null_block_id", null_block_id, conv_state_indices), None, num_accepted_tokens,
        query_start_loc, 0 if query_start_loc is None else max_query_len, None, None, None, None, None, "vllm", out,
        "auto",
    )  # fmt: skip
    if out is x and wants_gradient(weight, bias):
        result = refuse_backward(decode_op.declaration, result, None, tensors_in([weight, bias]))
    return result
