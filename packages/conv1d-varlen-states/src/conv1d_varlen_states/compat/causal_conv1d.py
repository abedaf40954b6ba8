"""causal-conv1d's functions, with its parameter names."""

import torch

from .._checks import history_len
from .._engines import decode_op
from .._last_states import last_states
from .._runtime.autograd import apply, wants_gradient
from .._runtime.checks import check_bool, check_tensor, check_writable
from .._varlen_conv1d import Conv1d, batched_conv1d_op

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`varlen_conv1d` of `x` `[batch, dim, seqlen]`, with its gradients.

    Args:
        x: with any strides. The result's tokens are contiguous if those of `x` are, and its channels otherwise.
        weight: `[dim, width]`, for a width of 1 to 16.
        bias: `[dim]`.
        seq_idx: integers `[batch, seqlen]`. A token reads only those of its own id, and a negative id gives zeros.
        initial_states: `[batch, dim, width - 1]`, which have the id of their row's first token.
        return_final_states: also return the last `width - 1` tokens of each row. It excludes `seq_idx`.
        final_states_out: where to put them, with `return_final_states`. It may be `initial_states`. That write
            records no gradient, so if one is wanted, a copy that has it is returned.
        activation: None, `"silu"` or `"swish"`.
    """
    check_bool("return_final_states", return_final_states)
    if return_final_states and seq_idx is not None:
        raise ValueError("seq_idx must be None with return_final_states, got a tensor")
    if final_states_out is not None and not return_final_states:
        raise ValueError("return_final_states must be True with final_states_out, got False")
    if final_states_out is not None and isinstance(initial_states, torch.Tensor):
        initial_states = initial_states.clone()  # they may be the same
    call = x, seq_idx, weight, bias, initial_states, activation, 1, "auto"
    wanted = wants_gradient(x, weight, bias, initial_states)
    out: torch.Tensor = apply(Conv1d, *call, True) if wanted else batched_conv1d_op(*call)
    if not return_final_states:
        return out

    (batch, dim, seqlen), history = x.shape, history_len(weight)
    kept = min(seqlen, history)
    tails = x[:, :, seqlen - kept :].mT.flatten(0, 1), torch.arange(batch + 1, device=x.device) * kept
    if final_states_out is not None:
        check_tensor("final_states_out", final_states_out, [batch, dim, history], dtypes=[x.dtype], device=x.device)
        check_writable("final_states_out", final_states_out)
        last_states(*tails, history, initial_states=initial_states, out=final_states_out)
        if not wants_gradient(x, initial_states):
            return out, final_states_out
    return out, last_states(*tails, history, initial_states=initial_states)


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: torch.Tensor | None = None,
    conv_state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`causal_conv1d` of `x` `[batch, dim]` or `[batch, dim, seqlen]`, as a new tensor. The whole state shifts.

    With `cache_seqlens` `[batch]` the state is a ring: token t goes to column `(cache_seqlens + t) % state_len`.
    A row whose entry of `conv_state_indices` is negative or past the end gives zeros.
    """
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation, conv_state_indices, None, cache_seqlens, None, None, 0, None, None,
        None, None, None, "causal_conv1d", None, "auto",
    )  # fmt: skip
    return result


def causal_conv1d_varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """`last_states` on the `auto` back end."""
    return last_states(x, cu_seqlens, state_len)


def causal_conv1d_varlen_states_ref(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """`last_states` in PyTorch."""
    return last_states(x, cu_seqlens, state_len, backend="torch")
