# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""What planning functions need to know about the GPU. Importing this needs Triton."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import triton

from .backend import interpreting

MIN_DOT = 16  # the least side of a `tl.dot`
TRITON_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
# The releases that get the Gluon kernels. Tests empty it to run the portable kernels on Hopper.
GLUON_RELEASES = [(3, minor) for minor in range(6, 10)]


def on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def device_properties(device: torch.device) -> Any:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)


def shared_memory(device: torch.device) -> int:
    """Bytes of shared memory that one program may use."""
    return 2**20 if interpreting() else int(device_properties(device)["max_shared_mem"])


def multiprocessors(device: torch.device) -> int:
    # Four are enough for the interpreter to split work as a GPU does.
    return 4 if interpreting() else int(device_properties(device)["multiprocessor_count"])


@cache
def cuda_arch(device: torch.device) -> int:
    """90 for sm_90, and so on. It is 0 on ROCm and in the interpreter."""
    if interpreting():
        return 0
    with on(device):
        target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def runs_gluon(device: torch.device) -> bool:
    """Whether a plan may choose a kernel that is written in Gluon for Hopper."""
    return cuda_arch(device) == 90 and TRITON_RELEASE in GLUON_RELEASES


def is_seen_aligned(number: int) -> bool:
    """Whether Triton takes an address or a stride to be aligned, as it must for an asynchronous copy to compile."""
    return not number % 16
