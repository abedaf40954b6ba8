# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The new tensors that a planned call needs each time: its results, and scratch."""

from collections.abc import Callable
from typing import Any

import torch

from .checks import Result

Launcher = Callable[[tuple[Any, ...], tuple[Any, ...]], None]  # takes the operands, and again with their addresses

# What inductor's code allocates with, on the current GPU. It is private, so it may be missing.
_empty_strided_cuda: Any = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None)


def allocator(result: Result, device: torch.device) -> Callable[[], torch.Tensor]:
    """`result.allocate(device)`, without the argument parsing and dispatch that are most of its cost."""
    model = result.allocate(torch.device("meta"))
    shape, strides, dtype, index = tuple(model.shape), model.stride(), model.dtype, device.index
    direct = device.type == "cuda" and _empty_strided_cuda is not None

    def allocate() -> torch.Tensor:
        if direct and torch._C._cuda_getDevice() == index:
            tensor: torch.Tensor = _empty_strided_cuda(shape, strides, dtype)
            return tensor
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def with_scratch(launch: Launcher, elements: int | None, dtype: torch.dtype, device: torch.device) -> Launcher:
    """Give `launch` one more operand, which is None without `elements`.

    It is new on each call, since streams and captured graphs could not share it.
    """
    if elements is None:
        return lambda operands, addresses: launch((*operands, None), (*addresses, None))
    allocate = allocator(Result((elements,), dtype), device)

    def launch_with_scratch(operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        scratch = allocate()
        launch((*operands, scratch), (*addresses, scratch.data_ptr()))

    return launch_with_scratch
