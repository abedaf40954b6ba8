"""A kernel launch that skips Triton's argument binding after the first call. Importing this needs Triton."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from .backend import interpreting
from .checks import INT32_MAX

# The releases whose `CompiledKernel.run` is known to take the arguments given below.
_DIRECT_RELEASES = ("3.4", "3.5", "3.6", "3.7", "3.8", "3.9")
_RELEASE = ".".join(triton.__version__.split(".")[:2])
_settings = triton.knobs.runtime

# Triton 3.9 unloads a kernel when it drops it, as it does if two threads compile the same one. Remembered launches
# and captured graphs would still hold its address.
_kept_loaded: set[Any] = set()

# Data moves as integers, which is bit-exact and needs no fp8 support in the GPU.
WORD_OF_SIZE = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def strides_of(tensor: torch.Tensor | None, ndim: int) -> tuple[int, ...]:
    """The strides of an optional argument, zeros when it is absent."""
    return (0,) * ndim if tensor is None else tensor.stride()


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes of shared memory that one program may use."""
    if interpreting():
        return 2**20
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def _can_overlap() -> bool:
    """Whether the current GPU has programmatic dependent launch, which starts a kernel while the last one drains."""
    if interpreting() or _RELEASE == "3.4":  # whose `gdc_wait` does not compile
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= 90)


def _hooked() -> bool:
    """Whether a profiler watches launches. A hook is a function in Triton 3.4 and a chain of them since."""
    enter, leave = _settings.launch_enter_hook, _settings.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class Launch:
    """A kernel with its one-dimensional grid and every argument fixed, except the leading pointers.

    All calls must pass tensors of the same device, dtypes and 16-byte alignment, as `Operation` does.
    `view_as` gives pointer parameters an element type other than their tensor's. The kernel's last parameter
    is `OVERLAP`, which it passes to `wait_for_earlier_kernels`.
    """

    def __init__(
        self, kernel: Any, programs: int, *, view_as: Mapping[str, Any] | None = None, **arguments: Any
    ) -> None:
        if programs > INT32_MAX:
            raise ValueError(f"a call must need at most {INT32_MAX} GPU blocks, got one that needs {programs}")
        self._kernel, self._programs = kernel, programs
        names = kernel.arg_names[:-1]
        self._element_types = [(view_as or {}).get(name) for name in names if name not in arguments]
        self._fixed = [arguments.pop(name) for name in names[len(self._element_types) :]]
        self._compiler_options = arguments
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Any) -> None:
        if self._direct is not None:
            run, function, metadata, fixed, device, current_device, current_stream = self._direct
            if current_device() == device and not _hooked():
                # Given an address instead of a tensor, the launcher does not ask the driver about it.
                pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
                stream = current_stream(device)
                run(self._programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *fixed)
                return
        if self._programs:
            self._launch_through_triton(tensors)

    def _launch_through_triton(self, tensors: tuple[Any, ...]) -> None:
        pointers = [
            tensor if tensor is None or element_type is None else triton.reinterpret(tensor, element_type)
            for tensor, element_type in zip(tensors, self._element_types, strict=True)
        ]
        with torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else nullcontext():
            overlap = _can_overlap()
            fixed, options = (*self._fixed, overlap), self._compiler_options | ({"launch_pdl": True} if overlap else {})
            compiled = self._kernel[(self._programs,)](*pointers, *fixed, **options)
            if compiled is None or hasattr(compiled, "result"):  # interpreted, or still compiling in the background
                return
            _kept_loaded.add(compiled)
            # ROCm also specialises on the size of each tensor's storage, which callers do not hold fixed.
            if _RELEASE in _DIRECT_RELEASES and compiled.metadata.target.backend == "cuda":
                driver = triton.runtime.driver.active
                run = compiled.run  # loads the binary, which sets `function`
                device, stream = driver.get_current_device, driver.get_current_stream
                self._direct = (run, compiled.function, compiled.packed_metadata, fixed, device(), device, stream)
