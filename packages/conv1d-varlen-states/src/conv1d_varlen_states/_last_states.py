"""Each sequence's last tokens."""

from typing import Annotated, Any

import torch

from ._checks import check_sequences
from ._runtime.autograd import (
    USE_REFERENCE,
    apply,
    is_being_exported,
    refuse_second_derivative,
    restored,
    savable,
    save,
    wants_gradient,
)
from ._runtime.backend import Backend
from ._runtime.checks import INT32_MAX, check_int, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Free
from ._runtime.plan import Result


@operation(for_gradient=USE_REFERENCE)
def last_states_op(x: Batched, cu_seqlens: Batched, state_len: int, initial_states: Batched | None) -> Result:
    check_sequences(x, cu_seqlens)
    check_int("state_len", state_len, 0, INT32_MAX)
    dim = x.shape[1]
    shape = (cu_seqlens.shape[0] - 1, dim, state_len)
    if initial_states is not None:
        check_tensor("initial_states", initial_states, shape, dtypes=[x.dtype], device=x.device)
    return Result("out", shape, x.dtype, strides=(state_len * dim, 1, dim))


@operation(outs=0, for_gradient=USE_REFERENCE)
def last_states_gradient_op(
    grad: Batched, cu_seqlens: Batched, tokens: Annotated[int, Free()], has_initial_states: bool
) -> tuple[Result, Result]:
    """Only autograd calls this, with arguments that have passed the checks of the forward pass."""
    sequences, dim, state_len = grad.shape
    initial_shape = (sequences, dim, state_len if has_initial_states else 0)
    return Result("x_grad", (tokens, dim), grad.dtype), Result("initial_grad", initial_shape, grad.dtype)


class _LastStates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        cu_seqlens: torch.Tensor,
        state_len: int,
        initial_states: torch.Tensor | None,
        backend: Backend,
    ) -> torch.Tensor:
        states = last_states_op(x, cu_seqlens, state_len, initial_states, None, backend)
        save(ctx, savable(cu_seqlens), x.shape[0], initial_states is not None, backend)
        return states.detach()  # the reference gives a view, which autograd would not let the caller change

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        cu_seqlens, tokens, has_initial_states, backend = restored(ctx)
        x_grad, initial_grad = last_states_gradient_op(
            grad.resolve_conj(), cu_seqlens, tokens, has_initial_states, backend
        )
        return x_grad, None, None, initial_grad if has_initial_states else None, None


def last_states(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_len: int,
    *,
    initial_states: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the last `state_len` tokens of each sequence, oldest first, copied bit for bit.

    It has gradients for `x` and `initial_states`. To train a long sequence in chunks, pass one chunk's result as the
    next chunk's `initial_states`, both here and to `varlen_conv1d`. The backward pass zeroes the gradients and then
    makes one launch. It has the same limits on derivatives as that of `varlen_conv1d`.

    Args:
        x: `[tokens, dim]`, the packed sequences, in any dtype of up to 8 bytes.
        cu_seqlens: `[sequences + 1]`, int32 or int64. Sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`. Its state is
            zeros unless `0 <= start <= end <= tokens`.
        state_len: how many tokens to keep.
        initial_states: `[sequences, dim, state_len]` in the dtype of `x`, the states before `x`. A sequence of fewer
            than `state_len` tokens is filled on the left from the end of its initial state, or by default with zeros.
        out: `[sequences, dim, state_len]`, to hold the result, which then has no gradient. It must not overlap `x` or
            `initial_states`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The states, `[sequences, dim, state_len]` in the dtype of `x`. In a new result, `dim` is the contiguous axis, as
            it is in causal-conv1d's.
    """
    if out is None and wants_gradient(x, initial_states) and not is_being_exported():  # then `backward` raises
        states: torch.Tensor = apply(_LastStates, x, cu_seqlens, state_len, initial_states, backend)
        return states
    return last_states_op(x, cu_seqlens, state_len, initial_states, out, backend)
