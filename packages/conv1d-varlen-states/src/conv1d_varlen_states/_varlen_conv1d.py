"""The convolution without a pool, and its gradients."""

from typing import Any

import torch

from ._checks import TokenTensor, check_filter, check_sequences, history_len, result_like
from ._runtime.autograd import USE_REFERENCE, apply, refuse_second_derivative, restored, savable, save, wants_gradient
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_tensor, is_traced
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Table
from ._runtime.plan import Result

MAX_TRAINING_WIDTH = 16  # the backward pass holds a sum for each tap too, and twice the tokens


@operation(outs=0, for_gradient=USE_REFERENCE)
def varlen_conv1d_op(
    x: Batched,
    cu_seqlens: Batched,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: Batched | None,
    activation: str | None,
    dilation: int,
) -> Result:
    check_sequences(x, cu_seqlens)
    check_filter(x, weight, bias, activation, dilation, MAX_TRAINING_WIDTH)
    if initial_states is not None:
        history: int | str = "history" if is_traced(dilation) else history_len(weight, dilation)
        shape = (cu_seqlens.shape[0] - 1, x.shape[1], history)
        check_tensor("initial_states", initial_states, shape, dtypes=[x.dtype], device=x.device)
    return result_like("out", x)


@operation(outs=0, for_gradient=USE_REFERENCE)
def batched_conv1d_op(
    x: TokenTensor,
    seq_idx: Table | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: Batched | None,
    activation: str | None,
    dilation: int,
) -> Result:
    """The same for causal-conv1d's `[batch, dim, seqlen]`, where a token reads only those of its own `seq_idx`."""
    check_tensor("x", x, ["batch", "dim", "seqlen"])
    check_filter(x, weight, bias, activation, dilation, MAX_TRAINING_WIDTH)
    batch, dim, seqlen = x.shape
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, [batch, seqlen], dtypes=INDEX_DTYPES, device=x.device)
    if initial_states is not None:
        shape = (batch, dim, history_len(weight, dilation))
        check_tensor("initial_states", initial_states, shape, dtypes=[x.dtype], device=x.device)
    return result_like("out", x)


@operation(outs=0, for_gradient=USE_REFERENCE)
def conv1d_gradient_op(
    grad: TokenTensor,
    x: TokenTensor,
    boundaries: Table | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: Batched | None,
    activation: str | None,
    dilation: int,
) -> tuple[Result, Result, Result, Result]:
    """Only autograd calls this, with checked arguments. `boundaries` is `cu_seqlens` or `seq_idx`, as `x` implies."""

    def like(name: str, tensor: torch.Tensor | None) -> Result:
        return Result(name, (0,), x.dtype) if tensor is None else Result(name, tuple(tensor.shape), tensor.dtype)

    return (
        result_like("x_grad", x),
        like("weight_grad", weight),
        like("bias_grad", bias),
        like("initial_grad", initial_states),
    )


class Conv1d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        boundaries: torch.Tensor | None,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        initial_states: torch.Tensor | None,
        activation: str | None,
        dilation: int,
        backend: Backend,
        batched: bool,
    ) -> torch.Tensor:
        convolve = batched_conv1d_op if batched else varlen_conv1d_op
        out = convolve(x, boundaries, weight, bias, initial_states, activation, dilation, backend)
        save(ctx, x, savable(boundaries), weight, bias, initial_states, activation, dilation, backend)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_derivative()
        x, boundaries, weight, bias, initial_states, *options = restored(ctx)
        x_grad, weight_grad, bias_grad, initial_grad = conv1d_gradient_op(
            grad, x, boundaries, weight, bias, initial_states, *options
        )
        bias_grad, initial_grad = None if bias is None else bias_grad, None if initial_states is None else initial_grad
        return x_grad, None, weight_grad, bias_grad, initial_grad, None, None, None, None


def varlen_conv1d(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    initial_states: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Convolve each sequence of a packed batch, with gradients and without a pool.

    The result has the same bits as that of `causal_conv1d` with a pool in the dtype of `x`. Skipped sequences, and
    tokens that are in no sequence, give zeros.

    It has gradients for `x`, `weight`, `bias` and `initial_states`. They have the same bits in every run, and no
    gradient crosses from one sequence into another. Only the inputs are saved for the backward pass, which makes two
    launches and allocates float32 scratch for partial sums of the gradients of `weight` and `bias`. Second derivatives,
    forward-mode derivatives, and gradients under `torch.func` or `torch.export` raise an error.
    `reference.varlen_conv1d` is plain PyTorch, which autograd can follow in those cases.

    Args:
        x: `[tokens, dim]`, the packed sequences, in float16, bfloat16 or float32.
        cu_seqlens: `[sequences + 1]`, int32 or int64. Sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`.
        weight: `[dim, width]` in float16, bfloat16 or float32, with a width of 1 to 16.
        bias: `[dim]` in float16, bfloat16 or float32.
        initial_states: `[sequences, dim, (width - 1) * dilation]` in the dtype of `x`. The tokens before each sequence,
            oldest first, as `last_states` returns them. Zeros by default.
        activation: None, or `"silu"`, which is also called `"swish"`.
        dilation: the distance between the tokens that the filter reads, from 1 to 4,096.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The convolution, `[tokens, dim]` in the dtype of `x`. Its tokens are contiguous if those of `x` are, and its
            channels otherwise.
    """
    call = x, cu_seqlens, weight, bias, initial_states, activation, dilation, backend
    if wants_gradient(x, weight, bias, initial_states):
        out: torch.Tensor = apply(Conv1d, *call, False)
        return out
    return varlen_conv1d_op(*call)
