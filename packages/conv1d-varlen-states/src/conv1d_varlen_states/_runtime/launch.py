# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""A kernel launch that skips Triton's argument binding after the first call. Importing this needs Triton."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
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
_knobs = triton.knobs.runtime

# Triton 3.9 unloads a kernel when it drops it, as it does if two threads compile the same one. Remembered launches
# and captured graphs would still hold its address.
_kept_loaded: set[Any] = set()

# Data moves as integers, which is bit-exact and needs no fp8 support in the GPU.
WORD_OF_SIZE = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
MIN_DOT = 16  # the least side of a `tl.dot`


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def strides_of(tensor: torch.Tensor | None, ndim: int) -> tuple[int, ...]:
    """The strides of an optional argument, zeros when it is absent."""
    return (0,) * ndim if tensor is None else tensor.stride()


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The fewest axes that walk `shape` in tensors of these strides: their sizes, then each tensor's strides.

    The innermost comes first. The outermost size is left as 0: `unravel` does not need it, and Triton would
    specialise on it.
    """
    axes: list[list[int]] = []
    for axis in reversed(range(len(shape))):
        steps = [each[axis] for each in strides]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] != 1:
            axes.append([shape[axis], *steps])
    axes = axes or [[1] + [0] * len(strides)]
    axes[-1][0] = 0
    return tuple(zip(*axes, strict=True))


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes of shared memory that one program may use."""
    if interpreting():
        return 2**20
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


@cache
def multiprocessors(device: torch.device) -> int:
    if interpreting():
        return 4  # enough for the interpreter to split work as a GPU does
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["multiprocessor_count"])


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def cuda_arch(device: torch.device) -> int:
    """90 for sm_90, and so on. It is 0 on ROCm and in the interpreter."""
    if interpreting():
        return 0
    with _on(device):
        target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def _viewed(operand: Any, element_type: Any) -> Any:
    if isinstance(operand, tuple):
        return tuple(map(_viewed, operand, element_type))
    if isinstance(operand, bool):  # Triton 3.6's interpreter cannot take one
        return int(operand)
    return operand if operand is None or element_type is None else triton.reinterpret(operand, element_type)


def bare_launcher(compiled: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """A compiled kernel's launcher, what it takes after the grid and the stream, and whether a tuple then follows.

    Triton's wrapper around its C launcher adds a tenth to a call's time. Unless it has scratch memory to allocate,
    it passes on the same values every time, so it is run once on a stand-in to learn them.
    """
    wrapper = compiled.run  # loads the binary, which sets `function`
    settings = (compiled.function, compiled.packed_metadata, None, None, None)
    varies = any(getattr(wrapper, name, 0) for name in ("global_scratch_size", "profile_scratch_size", "gsan_enabled"))
    if varies or not hasattr(wrapper, "launch"):
        return wrapper, settings, False
    stand_in, passed = copy(wrapper), []
    stand_in.launch = lambda *arguments: passed.extend(arguments)
    stand_in(1, 1, 1, 0, *settings, "argument")
    return wrapper.launch, tuple(passed[4:-1]), passed[-1] == ("argument",)


class Launch:
    """A kernel with its one-dimensional grid and every argument fixed, except the leading operands.

    A call passes those operands, and them again with each tensor's address in its place. All calls must have the
    same types, device, dtypes and 16-byte alignment, as `Operation` ensures.
    `view_as` gives pointer parameters an element type other than their tensor's, or a tuple of them for a tuple.
    The kernel's last parameter is `OVERLAP`, which it passes to `wait_for_earlier_kernels`.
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
        self._compiler_options = {"enable_fp_fusion": True, **arguments}  # Triton 3.9 warns unless it is told
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, operands: tuple[Any, ...], addresses: tuple[Any, ...]) -> None:
        if self._direct is not None:
            launcher, settings, nested, fixed, device, current_device, current_stream = self._direct
            # A profiler's hook is a function in Triton 3.4, and a chain of them since.
            enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
            if current_device() == device and not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave)):
                # Given an address instead of a tensor, the launcher does not ask the driver about it.
                arguments = (addresses + fixed,) if nested else addresses + fixed
                launcher(*((self._programs, 1, 1, current_stream(device)) + settings + arguments))  # noqa: RUF005
                return
        if self._programs:
            self._launch_through_triton(operands)

    def _launch_through_triton(self, operands: tuple[Any, ...]) -> None:
        pointers = [_viewed(*pair) for pair in zip(operands, self._element_types, strict=True)]
        with _on(operands[0].device):
            # Programmatic dependent launch starts a kernel while the last one drains. Triton 3.4 cannot compile it.
            overlap = cuda_arch(operands[0].device) >= 90 and _RELEASE != "3.4"
            fixed, options = (*self._fixed, overlap), self._compiler_options | ({"launch_pdl": True} if overlap else {})
            compiled = self._kernel[(self._programs,)](*pointers, *fixed, **options)
            if compiled is None or hasattr(compiled, "result"):  # interpreted, or still compiling in the background
                return
            _kept_loaded.add(compiled)
            if getattr(compiled.metadata, "instrumentation_mode", ""):  # it must not outlast the profiler's session
                return
            # ROCm also specialises on the size of each tensor's storage, which callers do not hold fixed.
            if _RELEASE in _DIRECT_RELEASES and compiled.metadata.target.backend == "cuda":
                driver = triton.runtime.driver.active
                device, stream = driver.get_current_device, driver.get_current_stream
                if device is torch.cuda.current_device:  # which first makes sure, slowly, that CUDA has started
                    device = torch._C._cuda_getDevice
                self._direct = (*bare_launcher(compiled), fixed, device(), device, stream)
