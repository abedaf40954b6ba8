# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The choice between the Triton kernels and plain PyTorch."""

import os
from typing import Literal, get_args

import torch

Backend = Literal["auto", "triton", "torch"]


def interpreting() -> bool:
    """Whether Triton's interpreter is switched on, by the spellings that Triton accepts."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def check_backend(backend: object) -> None:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str, got {type(backend).__name__}")
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def uses_triton(backend: str, device: torch.device) -> bool:
    """Whether a call runs the kernels. Raises if it should and cannot."""
    if backend == "torch":
        return False
    if not has_kernels(device):
        if backend == "auto":
            return False
        raise RuntimeError(
            f"backend='triton' cannot run on {device}: move the tensors to a GPU, "
            "or use CPU tensors and set TRITON_INTERPRET=1 before Python starts"
        )
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(
            "the Triton back end needs Triton: install a GPU build of torch or this package's "
            "[triton] extra, or pass backend='torch'"
        ) from error
    if interpreting() and isinstance(triton.language.zeros, triton.JITFunction):
        raise RuntimeError("TRITON_INTERPRET=1 was set after Triton was imported: set it before Python starts")
    return True
