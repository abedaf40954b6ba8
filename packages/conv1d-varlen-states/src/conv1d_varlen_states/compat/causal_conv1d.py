"""Drop-in replacements for the functions of the causal-conv1d package, with its names and parameters.

Unlike the originals, they take tensors with any strides, and wider filters. In a convolution, the tokens, states,
weights and biases are float16, bfloat16 or float32. Indices are int32 or int64.
"""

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
    """Convolve each row of a batch, with the gradients of `conv1d_varlen_states.varlen_conv1d`.

    Returning the final states takes a few more small launches and temporary tensors.

    Args:
        x: `[batch, dim, seqlen]`, the tokens.
        weight: `[dim, width]`, with a width of 1 to 16.
        bias: `[dim]`.
        seq_idx: `[batch, seqlen]`, each token's sequence id. A token reads only tokens with the same id, and a token
            with a negative id gives zeros.
        initial_states: `[batch, dim, width - 1]` in the dtype of `x`, the tokens before each row. They count as having
            the id of the row's first token.
        return_final_states: whether to return the last `width - 1` tokens of each row too. `seq_idx` must then be None.
        final_states_out: `[batch, dim, width - 1]` in the dtype of `x`, to hold the final states. It is refused without
            `return_final_states`, and may be `initial_states` itself. Autograd does not record this write, so if the
            states need a gradient, the function returns a copy that has one.
        activation: None, `"silu"` or `"swish"`.

    Returns:
        The convolution, with the shape and dtype of `x`. Its tokens are contiguous if those of `x` are, and its
            channels otherwise. With `return_final_states`, also the final states, `[batch, dim, width - 1]`.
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
    """Convolve each sequence's new tokens, and shift them into its state in place.

    The whole state shifts, even if it is longer than `width - 1`. There is no gradient: `backward` raises.

    Args:
        x: `[batch, dim]` or `[batch, dim, seqlen]`, the new tokens.
        conv_state: `[slots, dim, state_len]`, with `state_len >= width - 1`.
        weight: `[dim, width]`, with a width of 1 to 64.
        bias: `[dim]`.
        activation: None, `"silu"` or `"swish"`.
        cache_seqlens: `[batch]`. The state is then a ring buffer, and does not shift: token t is written to column
            `(cache_seqlens + t) % state_len`.
        conv_state_indices: `[batch]`, each sequence's slot. By default, sequence i has slot i. A sequence whose slot is
            negative or past the end is skipped, and gives zeros.

    Returns:
        The convolution, as a new tensor with the shape and dtype of `x`.
    """
    result: torch.Tensor = decode_op(
        x, conv_state, weight, bias, activation, conv_state_indices, None, cache_seqlens, None, None, 0, None, None,
        None, None, None, "causal_conv1d", None, "auto",
    )  # fmt: skip
    return result


def causal_conv1d_varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """Return the last tokens of each sequence, as `conv1d_varlen_states.last_states` does, with its gradient.

    Args:
        x: `[tokens, dim]`, the packed sequences, in any dtype of up to 8 bytes.
        cu_seqlens: `[sequences + 1]`, running totals of their lengths.
        state_len: how many tokens to keep. A shorter sequence is padded with zeros on the left.

    Returns:
        The states, `[sequences, dim, state_len]` in the dtype of `x`.
    """
    return last_states(x, cu_seqlens, state_len)


def causal_conv1d_varlen_states_ref(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """Compute `causal_conv1d_varlen_states` in plain PyTorch.

    Args:
        x: `[tokens, dim]`, the packed sequences, in any dtype of up to 8 bytes.
        cu_seqlens: `[sequences + 1]`, running totals of their lengths.
        state_len: how many tokens to keep. A shorter sequence is padded with zeros on the left.

    Returns:
        The states, `[sequences, dim, state_len]` in the dtype of `x`.
    """
    return last_states(x, cu_seqlens, state_len, backend="torch")
