# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Everything that depends on how Triton compiles and launches a kernel. Importing this needs Triton."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import private
from .backend import interpreting
from .checks import INT32_MAX
from .gpu import TRITON_RELEASE, cuda_arch, on
from .plan import Descriptor, Launch, Ref, Unspecialized, leaves, map_leaves, rebuilt
from .sizes import Size, current_value

# The releases whose launchers, and whose rules for specialising a kernel, have been read.
DIRECT_RELEASES = [(3, minor) for minor in range(4, 10)]
runtime_knobs = triton.knobs.runtime

# Triton 3.9 unloads a kernel when it drops it, as it does if two threads compile the same one. Generated code and
# captured graphs would still hold its address.
kept_loaded: set[Any] = set()


class BareDescriptor(NamedTuple):
    """What a launcher reads of a `Descriptor`. Triton's own class checks its fields, which takes several µs."""

    base: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


def kernel_arguments(launch: Launch, device: torch.device) -> tuple[Any, ...]:
    """A launch's arguments in order, with `OVERLAP`, and with constants marked as Triton needs them."""
    return (*map(_marked, launch.arguments, launch.arguments.values()), _overlaps(device))


def _marked(name: str, argument: Any, in_group: bool = False) -> Any:
    if isinstance(argument, Descriptor):
        return argument
    if not isinstance(argument, tuple):
        if name.isupper():
            return tl.constexpr(argument) if in_group and argument is not None else argument
        return int(argument) if isinstance(argument, bool) else argument  # Triton 3.6's interpreter cannot take a bool
    if not name.isupper():
        names = getattr(argument, "_fields", [name] * len(argument))
        members = [_marked(*pair, in_group=True) for pair in zip(names, argument, strict=True)]
        is_nested = hasattr(argument, "_fields") and any(isinstance(member, tuple) for member in members)
        return _with_last_field(type(argument))(*members, tl.constexpr(0)) if is_nested else rebuilt(argument, members)
    # In Triton 3.4 to 3.6, a field that is not itself a constexpr cannot be passed on or used as a size.
    wraps = hasattr(argument, "_fields") and (in_group or not interpreting())
    return rebuilt(argument, list(map(tl.constexpr, argument))) if wraps else argument


@cache
def _with_last_field(group: Any) -> Any:
    """Triton 3.6 loses the constants of a group within a group, unless the outer one ends in a constant."""
    return NamedTuple(group.__name__, [*group.__annotations__.items(), ("END", int)])


def _overlaps(device: torch.device) -> bool:
    # Programmatic dependent launch starts a kernel while the last one drains. Triton 3.4 cannot compile it.
    return cuda_arch(device) >= 90 and TRITON_RELEASE > (3, 4)


def compiler_options(launch: Launch, device: torch.device) -> dict[str, Any]:
    options = {"enable_fp_fusion": True, **launch.options}  # Triton 3.9 warns unless it is told
    if not cuda_arch(device):
        options.pop("maxnreg", None)  # which ROCm refuses
    return options | {"launch_pdl": True} if _overlaps(device) else options


def _fake_pointer(dtype: Any, address: int, **others: Any) -> Any:
    return SimpleNamespace(dtype=dtype, data_ptr=lambda: address, **others)


def _featureless(argument: Any) -> Any:
    """A stand-in of the same type, with nothing for Triton to specialise on."""
    if isinstance(argument, Ref):
        return _fake_pointer(argument.view or argument.dtype, 1)
    value = current_value(argument)
    if type(value) is not int:
        return value
    return 3 if -INT32_MAX - 1 <= value <= INT32_MAX else 2**32 + 3


def for_compiling(argument: Any) -> Any:
    """The arguments that choose the compiled kernel: the real ones, except in `Unspecialized` fields."""
    if not isinstance(argument, tuple):
        return argument
    types = getattr(type(argument), "__annotations__", {}).values() or [None] * len(argument)
    pairs = zip(argument, types, strict=True)
    return rebuilt(
        argument, [_featureless(each) if kind is Unspecialized else for_compiling(each) for each, kind in pairs]
    )


def record_specialization(launch: Launch) -> None:
    """Branch on all that Triton specialises on, so that one compiled kernel serves every call of the plan."""
    if interpreting():
        return
    unspecialized = getattr(launch.kernel, "do_not_specialize", ())
    for name, argument in launch.arguments.items():
        if isinstance(argument, Descriptor):
            continue
        for each in leaves(argument):
            if isinstance(each, Size) and type(each.value) is int:
                bool((each <= INT32_MAX) & (each >= -INT32_MAX - 1 if each.signed else True))
        for each in () if name in unspecialized else leaves(for_compiling(argument)):
            if isinstance(each, Ref):
                bool(each.address % 16)
            elif isinstance(each, Size) and type(each.value) is int and each % 16:
                bool(each == 1)


def _example(argument: Any) -> Any:
    if not isinstance(argument, Ref):
        return current_value(argument)
    if argument.view is not None:
        return _fake_pointer(argument.view, current_value(argument.address))
    # ROCm also specialises on the size of a tensor's storage.
    return _fake_pointer(argument.dtype, current_value(argument.address), ptr_range=lambda: argument.storage_bytes)


def _for_triton(arguments: tuple[Any, ...]) -> list[Any]:
    return [each.for_triton() if isinstance(each, Descriptor) else each for each in arguments]


def compile_kernel(launch: Launch, device: torch.device, arguments: tuple[Any, ...] | None = None) -> Any:
    """The loaded kernel for these arguments, or for those of the call that was planned. Triton caches it."""
    if arguments is None:
        arguments = map_leaves(_example, for_compiling(kernel_arguments(launch, device)))
    with on(device):
        compiled = launch.kernel.warmup(*_for_triton(arguments), grid=(1,), **compiler_options(launch, device))
        compiled = compiled.result() if hasattr(compiled, "result") else compiled  # under `AsyncCompileMode`
        compiled[1, 1, 1]  # loads it
    kept_loaded.add(compiled)
    return compiled


def bind_context(launch: Launch, device: torch.device) -> Callable[[], None] | None:
    """What must run before a launch with descriptors: encoding one needs a CUDA context, which a new thread lacks."""
    has_descriptors = any(isinstance(each, Descriptor) for each in launch.arguments.values())
    return partial(torch.cuda.set_device, device.index) if has_descriptors and device.type == "cuda" else None


def ordinary_launcher(launch: Launch, device: torch.device) -> Callable[[int, Any, Any], None]:
    """Launches by Triton's public interface, given the programs, the arguments, and those `for_compiling`."""
    bind = bind_context(launch, device)

    def run(programs: int, arguments: tuple[Any, ...], compiled_for: tuple[Any, ...]) -> None:
        with on(device):
            if bind:
                bind()
            if interpreting():
                launch.kernel[(programs,)](*arguments)
            else:
                compile_kernel(launch, device, compiled_for)[programs, 1, 1](*_for_triton(arguments))

    return run


def bare_launcher(compiled: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """A compiled kernel's launcher, what it takes after the grid and the stream, and whether a tuple then follows.

    Triton's wrapper around its C launcher adds a tenth to a call's time. Unless it has scratch memory to allocate,
    it passes on the same values every time, so it is run once on a stand-in to learn them.
    """
    wrapper = compiled.run
    settings = (compiled.function, compiled.packed_metadata, None, None, None)
    varies = any(getattr(wrapper, name, 0) for name in ("global_scratch_size", "profile_scratch_size", "gsan_enabled"))
    if varies or not hasattr(wrapper, "launch"):
        return wrapper, settings, False
    stand_in, passed = copy(wrapper), []
    stand_in.launch = lambda *arguments: passed.extend(arguments)
    stand_in(1, 1, 1, 0, *settings, "argument")
    return wrapper.launch, tuple(passed[4:-1]), passed[-1] == ("argument",)


def device_and_stream_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    driver = triton.runtime.driver.active
    get_device = driver.get_current_device  # torch's first makes sure, slowly, that CUDA has started
    return private.current_gpu if get_device is torch.cuda.current_device else get_device, driver.get_current_stream


def current_gpu() -> int:
    return device_and_stream_getters()[0]()


def is_profiled() -> Any:
    # A profiler's hook is a function in Triton 3.4, and a chain of them since.
    enter, leave = runtime_knobs.launch_enter_hook, runtime_knobs.launch_exit_hook
    return getattr(enter, "calls", enter) or getattr(leave, "calls", leave)


def has_direct_launch(device: torch.device) -> bool:
    """Whether generated code may call the C launchers. On ROCm a plan's conditions do not settle the kernel."""
    return TRITON_RELEASE in DIRECT_RELEASES and cuda_arch(device) > 0


def is_instrumented() -> bool:
    """Kernels that are compiled for a profiler's session must not outlast it."""
    return bool(getattr(triton.knobs.compilation, "instrumentation_mode", ""))
