"""Each sequence's last tokens."""

from typing import Annotated, Any

import torch

from ._checks import check_sequences
from ._runtime.autograd import (
    USE_REFERENCE,
    apply,
    is_being_exported,
    refuse_second_derivative,
    savable,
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
        ctx.save_for_backward(savable(cu_seqlens))
        ctx.tokens, ctx.has_initial_states, ctx.backend = x.shape[0], initial_states is not None, backend
        return states.detach()  # the reference gives a view, which autograd would not let the caller change

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        (cu_seqlens,) = ctx.saved_tensors
        x_grad, initial_grad = last_states_gradient_op(
            grad.resolve_conj(), cu_seqlens, ctx.tokens, ctx.has_initial_states, ctx.backend
        )
        return x_grad, None, None, initial_grad if ctx.has_initial_states else None, None


def last_states(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_len: int,
    *,
    initial_states: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return each sequence's last `state_len` tokens as `[sequences, dim, state_len]`, oldest first, bit for bit.

    A new result has `dim` as its contiguous axis. It has gradients for `x` and `initial_states`.

    Args:
        x: `[tokens, dim]`, the sequences packed one after another.
        cu_seqlens: int32 or int64 `[sequences + 1]`; sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`. Unless
            `0 <= start <= end <= tokens`, its state is zeros.
        state_len: tokens to keep.
        initial_states: the states before `x`, which fill a shorter sequence on the left. Zeros by default.
        out: where to put the result. It must not overlap `initial_states`, and records no gradient.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    if out is None and wants_gradient(x, initial_states) and not is_being_exported():  # then `backward` raises
        states: torch.Tensor = apply(_LastStates, x, cu_seqlens, state_len, initial_states, backend)
        return states
    return last_states_op(x, cu_seqlens, state_len, initial_states, out, backend)
