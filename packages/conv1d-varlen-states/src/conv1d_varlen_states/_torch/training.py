"""The references of the backward passes, and of the convolution of a batch."""

import torch

from .._last_states import last_states_gradient_op
from .._runtime.torch_functions import bits
from .._varlen_conv1d import batched_conv1d_op, conv1d_gradient_op
from .states import state_columns
from .taps import convolve, list_inputs, pack, packed_sources, positions_read, shaped_like, weighted_sums


def _batched_sources(
    x: torch.Tensor, seq_idx: torch.Tensor | None, width: int, dilation: int, initial_states: torch.Tensor | None
) -> torch.Tensor:
    sources = packed_sources(*pack(x), width, dilation, initial_states)
    if seq_idx is None:
        return sources
    read = positions_read(torch.arange(x.shape[2], device=x.device), width, dilation)
    linked = (seq_idx[:, read.clamp(min=0)] == seq_idx[:, None]) & (seq_idx[:, None] >= 0)  # [batch, width, seqlen]
    return torch.where(linked.transpose(0, 1).flatten(1), sources, -1)


@batched_conv1d_op.differentiable_reference
def batched_conv1d(
    x: torch.Tensor,
    seq_idx: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    activation: str | None,
    dilation: int,
) -> torch.Tensor:
    sources = _batched_sources(x, seq_idx, weight.shape[1], dilation, initial_states)
    return shaped_like(convolve(list_inputs(pack(x)[0], initial_states), sources, weight, bias, activation), x)


@conv1d_gradient_op.reference
def conv1d_gradient(
    grad: torch.Tensor,
    x: torch.Tensor,
    boundaries: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    activation: str | None,
    dilation: int,
) -> tuple[torch.Tensor, ...]:
    if x.ndim == 2 and boundaries is not None:
        tokens, sources = x, packed_sources(x, boundaries, weight.shape[1], dilation, initial_states)
    else:
        tokens, grad = pack(x)[0], pack(grad)[0]
        sources = _batched_sources(x, boundaries, weight.shape[1], dilation, initial_states)
    inputs, sum_grad = list_inputs(tokens, initial_states), grad.float()
    if activation is not None:
        total = weighted_sums(inputs, sources, weight, bias)
        sum_grad = sum_grad * total.sigmoid() * (1 + total * (1 - total.sigmoid()))
    sum_grad = torch.where(sources[-1, :, None] >= 0, sum_grad, 0)

    inputs_grad = torch.zeros_like(inputs)
    for rows, tap in zip(sources, weight.float().T, strict=True):
        inputs_grad.index_put_((rows,), tap * sum_grad, accumulate=True)
    weight_grad = torch.stack([(inputs[rows] * sum_grad).sum(0) for rows in sources], 1).to(weight.dtype)
    bias_grad, initial_grad = x.new_empty(0), x.new_empty(0)
    if bias is not None:
        bias_grad = sum_grad.sum(0).to(bias.dtype)
    if initial_states is not None:
        initial_grad = initial_states.new_empty(initial_states.shape)
        initial_grad.mT.copy_(inputs_grad[len(tokens) : -1].view(initial_states.mT.shape))
    return shaped_like(inputs_grad[: len(tokens)], x), weight_grad, bias_grad, initial_grad


@last_states_gradient_op.reference
def last_states_gradient(
    grad: torch.Tensor, cu_seqlens: torch.Tensor, tokens: int, has_initial_states: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    sequences, dim, state_len = grad.shape
    position, token, in_order = state_columns(cu_seqlens, tokens, state_len)
    x_grad, initial_grad = grad.new_zeros(tokens, dim), grad.new_zeros(sequences, dim, state_len * has_initial_states)
    from_x = in_order & (position >= 0)
    bits(x_grad)[token[from_x]] = bits(grad).mT[from_x]
    if has_initial_states:
        sequence, step = (in_order & (position < 0)).nonzero(as_tuple=True)
        bits(initial_grad)[sequence, :, position[sequence, step]] = bits(grad)[sequence, :, step]
    return x_grad, initial_grad
