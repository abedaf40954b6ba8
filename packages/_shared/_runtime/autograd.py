"""For operations that have a gradient: when a call records it, and what is refused so that none is silently lost."""

from typing import Any

import torch

from . import private
from .operators import NAMESPACE

USE_REFERENCE = f"use {NAMESPACE}.reference, which has every derivative"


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


def refuse_second_derivative() -> None:
    """Call this first in a backward pass, where grad mode is on only if that pass is itself to be differentiated."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"the backward pass has no gradient of its own, got create_graph=True: {USE_REFERENCE}")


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


def save(ctx: Any, *values: Any) -> None:
    """Keep tensors and options for `restored`."""
    ctx.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in values])
    ctx.options = [None if isinstance(each, torch.Tensor) else each for each in values]


def restored(ctx: Any) -> list[Any]:
    """What `save` was given, in order."""
    return [option if tensor is None else tensor for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)]


def is_from_inference_mode(tensor: torch.Tensor) -> bool:
    """Autograd saves no such tensor."""
    return not torch.compiler.is_compiling() and tensor.is_inference()


def savable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.clone() if tensor is not None and is_from_inference_mode(tensor) else tensor
