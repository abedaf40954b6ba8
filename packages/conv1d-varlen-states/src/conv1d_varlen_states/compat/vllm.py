"""vLLM's `model_executor.layers.mamba.ops.causal_conv1d`, with its parameter names.

Without drafts, only a state's first `width - 1` columns are used. A sequence is skipped if its slot is `null_block_id`,
negative or past the end. Arguments are always checked, whatever `validate_data` says.
"""

from typing import Any

import torch

from .._engines import decode_op, prefill_op
from .._runtime.autograd import wants_gradient
from .._runtime.gradients import refuse_backward
from .._runtime.parameters import tensors_in
from ._options import activation_name, packed_tokens, slot_to_skip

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
    """`causal_conv1d` of `x` `[dim, tokens]`. Skipped sequences give zeros. `metadata` is not needed."""
    _check_width(weight)
    skip_slot = slot_to_skip("null_block_id", null_block_id, cache_indices)
    if (padding := slot_to_skip("pad_slot_id", pad_slot_id, cache_indices)) is not None and 0 <= padding != skip_slot:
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
    """`causal_conv1d` of `x` `[batch, dim]`, `[batch, dim, seqlen]`, or `[tokens, dim]` with `query_start_loc`.

    Without `out` it overwrites `x`, and a skipped sequence's result is left as it is. If the state has another dtype
    than `x`, the result is a new tensor instead, and a skipped sequence's is zeros.
    `num_accepted_tokens` is `accepted`, for which the state must have `width - 2 + max_query_len` columns. A
    sequence is also skipped if its tokens, or its number of accepted ones, do not fit the state.
    """
    _check_width(weight)
    if out is None and getattr(x, "dtype", None) == getattr(conv_state, "dtype", None):
        out = x
    if out is x and wants_gradient(x):  # its gradient would pass for that of the result
        raise ValueError("x is overwritten and must not require grad, got a tensor that does: detach it")
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation_name(activation), _first_column(conv_state_indices),
        slot_to_skip("null_block_id", null_block_id, conv_state_indices), None, num_accepted_tokens, query_start_loc,
        0 if query_start_loc is None else max_query_len, None, None, None, None, None, "vllm", out, "auto",
    )  # fmt: skip
    if out is x and wants_gradient(weight, bias):
        result = refuse_backward(decode_op.declaration, result, None, tensors_in([weight, bias]))
    return result
