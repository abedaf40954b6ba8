"""The package's functions in plain PyTorch, which `backend="torch"` runs.

Autograd follows this module's `varlen_conv1d` and `last_states` as it does any PyTorch code. Use them for second
derivatives, forward-mode derivatives and `torch.func`.
"""

import torch

from ._checks import history_len
from ._last_states import last_states_op
from ._pool import causal_conv1d_op, update_states_op
from ._runtime.parameters import is_differentiable
from ._runtime.torch_functions import bits, deliver
from ._torch.states import find_served, last_columns, read_states, write_states
from ._torch.taps import convolve, find_sources, list_inputs, packed_sources, positions_read, shaped_like
from ._varlen_conv1d import varlen_conv1d_op

__all__ = ["causal_conv1d", "last_states", "update_states", "varlen_conv1d"]


@last_states_op.differentiable_reference
def last_states(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_len: int,
    *,
    initial_states: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `conv1d_varlen_states.last_states`."""
    wants_gradient = x.requires_grad or (initial_states is not None and initial_states.requires_grad)
    if out is None and (wants_gradient or (is_differentiable(x.dtype) and x.element_size() > 1)):
        return last_columns(x, cu_seqlens, state_len, initial_states)
    initial_bits = None if initial_states is None else bits(initial_states)
    return deliver(last_columns(bits(x), cu_seqlens, state_len, initial_bits).view(x.dtype), out)


@update_states_op.reference
def update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None = None,
    skip_slot: int | None = None,
) -> None:
    """See `conv1d_varlen_states.update_states`."""
    old, served = read_states(pool, slots, cu_seqlens, len(x), has_initial_state, skip_slot, source_slots)
    write_states(pool, slots, x.to(pool.dtype), cu_seqlens, old, served)


@causal_conv1d_op.reference
def causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    skip_slot: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `conv1d_varlen_states.causal_conv1d`."""
    tokens, history = x.to(pool.dtype), history_len(weight, dilation)
    old, served = read_states(
        pool, slots, cu_seqlens, len(x), has_initial_state, skip_slot, source_slots, accepted, history
    )
    sequence, position = find_served(cu_seqlens, len(x), served)
    sources = find_sources(sequence, position, positions_read(position, weight.shape[1], dilation), old)
    result = convolve(list_inputs(tokens, old), sources, weight, bias, activation)
    write_states(pool, slots, tokens, cu_seqlens, old, served, drafts=accepted is not None)
    return deliver(result.to(x.dtype), out)


@varlen_conv1d_op.differentiable_reference
def varlen_conv1d(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    initial_states: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> torch.Tensor:
    """See `conv1d_varlen_states.varlen_conv1d`."""
    sources = packed_sources(x, cu_seqlens, weight.shape[1], dilation, initial_states)
    return shaped_like(convolve(list_inputs(x, initial_states), sources, weight, bias, activation), x)
