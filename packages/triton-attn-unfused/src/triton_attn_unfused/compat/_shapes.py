"""The check that drop-ins make before they reshape their arguments."""

from typing import Any

import torch

from .._runtime.checks import check_tensor


def check_shape(name: str, tensor: Any, *shape: int | str) -> None:
    """A fast test that calls `check_tensor` only to raise. Sizes given as words must follow those given as numbers."""
    fixed = tuple(size for size in shape if not isinstance(size, str))
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != len(shape) or tensor.shape[: len(fixed)] != fixed:
        check_tensor(name, tensor, shape)
