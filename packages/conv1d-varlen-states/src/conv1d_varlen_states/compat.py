"""causal-conv1d's names for `last_states`, with its parameter names."""

import torch

from ._last_states import last_states

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]


def causal_conv1d_varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """`last_states` on the `auto` back end."""
    return last_states(x, cu_seqlens, state_len)


def causal_conv1d_varlen_states_ref(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """`last_states` in PyTorch."""
    return last_states(x, cu_seqlens, state_len, backend="torch")
