"""For operations that have a gradient: when a call records it, and what is refused so that none is silently lost."""

from typing import Any

import torch

from . import private
from .operators import NAMESPACE
from .parameters import Declaration

USE_REFERENCE = f"use {NAMESPACE}.reference, whose form of this operation has every derivative"


def wants_gradient(*inputs: Any) -> bool:
    """Whether plain autograd follows any of these. They are unchecked, so may not be tensors.

    Under `torch.func` the answer is no. The operation then makes `backward` raise, as one without a gradient does.
    """
    if torch.is_grad_enabled():
        for each in inputs:
            if each is not None and getattr(each, "requires_grad", False):
                return not private.transforms_are_active()
    return False


def refuse_gradients(**inputs: Any) -> None:
    for name, each in inputs.items():
        if wants_gradient(each):
            raise ValueError(
                f"{name} must not require grad, got a tensor that does: detach it, call under torch.no_grad(), "
                f"or {USE_REFERENCE}"
            )


def refuse_second_derivative(advice: str = USE_REFERENCE) -> None:
    """Call this first in a backward pass, where grad mode is on only if that pass is itself to be differentiated."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"the backward pass has no gradient of its own, got create_graph=True: {advice}")


def is_being_exported() -> bool:
    if not (torch.compiler.is_dynamo_compiling() or private.count_dispatch_modes()):  # another thread may be exporting
        return False
    # Up to torch 2.11, dynamo takes `is_exporting()` to be true whatever it traces for. Torch 2.16 has no flag.
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def apply(function: Any, *arguments: Any) -> Any:
    if is_being_exported():
        raise RuntimeError(f"torch.export would lose this gradient: export under torch.no_grad(), or {USE_REFERENCE}")
    if torch.compiler.is_compiling():  # which refuses to give an autograd function one tensor twice
        arguments = tuple(each.view_as(each) if isinstance(each, torch.Tensor) else each for each in arguments)
    return function.apply(*arguments)


def _outside_inference_mode(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd saves no tensor from that mode, so it gets a copy. A broadcast axis stays broadcast."""
    if torch.compiler.is_dynamo_compiling() or not tensor.is_inference():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def save(ctx: Any, *values: Any) -> None:
    """Keep tensors and options for `restored`. In traced code, one from inference mode must be made `savable` first."""
    tensors = [_outside_inference_mode(each) if isinstance(each, torch.Tensor) else None for each in values]
    ctx.save_for_backward(*tensors)
    ctx.options = [None if isinstance(each, torch.Tensor) else each for each in values]


def restored(ctx: Any) -> list[Any]:
    """What `save` was given, in order."""
    return [option if tensor is None else tensor for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)]


def wanted_gradients(ctx: Any, declaration: Declaration) -> list[str]:
    """The names of the inputs that need one. An autograd function must take the operation's inputs last."""
    needed = ctx.needs_input_grad[-len(declaration.inputs) :]
    return [each.name for each, is_needed in zip(declaration.inputs, needed, strict=True) if is_needed]


def in_order(ctx: Any, declaration: Declaration, **grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """What `backward` returns for such a function, given the gradients by name."""
    wanted, leading = wanted_gradients(ctx, declaration), len(ctx.needs_input_grad) - len(declaration.inputs)
    return *[None] * leading, *[grads[each.name] if each.name in wanted else None for each in declaration.inputs]


def may_be_from_inference_mode(tensor: torch.Tensor) -> bool:
    """Traced code cannot ask, and knows only that one which requires grad is not."""
    return not tensor.requires_grad if torch.compiler.is_compiling() else tensor.is_inference()


@torch.library.custom_op(f"{NAMESPACE}::_copy", mutates_args=())
def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """torch.compile would save the original of a plain clone."""
    return tensor.clone()


_copy.register_fake(torch.empty_like)


def savable(small: Any) -> Any:
    """In traced code, a copy of a tensor that `may_be_from_inference_mode`. Most are not, so it must be small."""
    is_copied = torch.compiler.is_compiling() and isinstance(small, torch.Tensor) and may_be_from_inference_mode(small)
    return _copy(small) if is_copied else small
