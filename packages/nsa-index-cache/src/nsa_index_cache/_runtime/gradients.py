# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""A result that has no gradient makes `backward` raise, so that training never goes on without it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd import forward_ad

from . import private
from .operators import NAMESPACE
from .parameters import Declaration, is_differentiable, map_new_results, tensors_in


def _message(declaration: Declaration) -> str:
    """It names no function, since a drop-in or a reference may have made the call."""
    return f"a call to {NAMESPACE} cannot give this gradient: detach its inputs, or {declaration.for_gradient}"


def followed_inputs(declaration: Declaration, inputs: Sequence[Any], out: Any) -> list[torch.Tensor]:
    """Those that autograd may follow into a new result. A tangent is refused, as it has no `backward` to raise in."""
    if not declaration.for_gradient or (out is not None and declaration.outs == declaration.results):
        return []
    floats = [each for each in tensors_in(inputs) if is_differentiable(each.dtype)]
    in_dual_level = private.forward_ad._current_level >= 0
    if in_dual_level and any(forward_ad.unpack_dual(each).tangent is not None for each in floats):
        raise ValueError(f"an input must have no forward-mode tangent, got one that has. {_message(declaration)}")
    if (in_dual_level or torch.is_grad_enabled()) and private.transforms_are_active():
        return floats  # `vmap` hides whether they require grad
    return [each for each in floats if each.requires_grad] if torch.is_grad_enabled() else []


class _NoGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: torch.Tensor, message: str, *inputs: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise RuntimeError(ctx.message)

    jvp = backward


# The same for traced code. torch.compile traces a backward pass along with the forward one, so the error waits in an
# operator until that pass runs.
@torch.library.custom_op(f"{NAMESPACE}::_no_gradient", mutates_args=())
def _traced_no_gradient(result: torch.Tensor, message: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return result.clone()


@torch.library.custom_op(f"{NAMESPACE}::_raise_for_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _raise_for_gradient(grad: torch.Tensor, message: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    # A compiled backward pass gives zeros to the results that the loss does not use. CUDA has no `any` for some fp8.
    if (grad.float() if grad.itemsize == 1 else grad).any():
        raise RuntimeError(message)
    return grad.new_zeros(shape, dtype=dtype)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.message, ctx.inputs = inputs[1], [(each.shape, each.dtype) for each in inputs[2]]


_traced_no_gradient.register_fake(lambda result, message, inputs: torch.empty_like(result))
_traced_no_gradient.register_vmap(lambda info, axes, *arguments: (_traced_no_gradient(*arguments), axes[0]))
_traced_no_gradient.register_autograd(
    lambda ctx, grad: (None, None, [_raise_for_gradient(grad, ctx.message, *each) for each in ctx.inputs]),
    setup_context=_note_inputs,
)
_raise_for_gradient.register_fake(lambda grad, message, shape, dtype: grad.new_empty(shape, dtype=dtype))


def _tied(result: torch.Tensor, message: str, inputs: Sequence[torch.Tensor]) -> Any:
    if not is_differentiable(result.dtype):
        return result
    if not (torch.compiler.is_compiling() or private.count_dispatch_modes()):
        with suppress(RuntimeError):  # `torch.func.functionalize` takes no autograd function
            return _NoGradient.apply(result, message, *inputs)
    return _traced_no_gradient(result, message, inputs)


def refuse_backward(declaration: Declaration, returned: Any, out: Any, followed: Sequence[torch.Tensor]) -> Any:
    """Tie each new float result to the `followed_inputs`, by a step of autograd that raises."""
    if not followed:
        return returned
    return map_new_results(declaration, lambda result: _tied(result, _message(declaration), followed), returned, out)
