"""A stand-in for Triton's driver: kernels are specialised and compiled for a real GPU, and launches are recorded."""

import itertools
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import code_generator

from testkit.runtime import forget_plans, runtime_modules

# Each with the shared memory that one program may use. Triton refuses to load a kernel that needs more.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166912),
    "sm_86": (GPUTarget("cuda", 86, 32), 101376),
    "sm_89": (GPUTarget("cuda", 89, 32), 101376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232448),
    "sm_120": (GPUTarget("cuda", 120, 32), 101376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65536),
}
_handles, _unloaded = itertools.count(1), set()


def _flat(value):
    if hasattr(value, "base") and hasattr(value, "strides"):  # a TMA descriptor
        return _flat((value.base, *value.shape, *value.strides))
    if isinstance(value, tuple):
        return [item for part in value for item in _flat(part)]
    if isinstance(value, tl.constexpr):
        return _flat(value.value)
    return [value.data_ptr() if hasattr(value, "data_ptr") else value]


class Recorder:
    def __init__(self, name):
        target, shared_memory = TARGETS[name]
        self.launches = []  # every launch, as the driver sees it
        self.looked_up = []  # the compiled kernel, each time that Triton was asked for one
        self.device, self.stream = list(TARGETS).index(name), 0  # Triton keeps its kernels by device
        self.get_current_target = lambda: target
        self.get_current_device = lambda: self.device
        self.get_current_stream = lambda device=None: self.stream
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared_memory, "multiprocessor_count": 132},
            load_binary=lambda *arguments: (handle := next(_handles), handle, 0, 0, 1024),
            unload_module=_unloaded.add,
        )

    @staticmethod
    def launcher_cls(source, metadata):
        def record(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            assert function not in _unloaded
            launch = SimpleNamespace(grid=(x, y, z), stream=stream, function=function, arguments=_flat(arguments))
            triton.runtime.driver.active.launches.append(launch)

        return record

    @property
    def kernels(self):
        """The compiled kernel of each launch."""
        by_function = {kernel.function: kernel for kernel in self.looked_up}
        return [by_function[launch.function] for launch in self.launches]

    def kernel_count(self):
        return len({launch.function for launch in self.launches})


class _UncompiledKernel:
    """Stands for a compiled kernel where a test asks only which calls share one."""

    def __init__(self, source, **options):
        self.function, self.packed_metadata, self.run = next(_handles), None, Recorder.launcher_cls(source, None)

    def __getitem__(self, grid):
        stream = triton.runtime.driver.active.stream
        return lambda *arguments: self.run(*grid, stream, self.function, None, None, None, None, *arguments)


def _constants(value):
    if isinstance(value, tl.tuple):
        return list(map(_constants, value))
    return value.value if isinstance(value, tl.constexpr) else None


def _refuse_garbled_constants(monkeypatch):
    """Triton 3.5 and 3.6 copy each variable at a branch or loop, and can give a nested tuple's copy wrong constants."""
    clone = code_generator._clone_triton_value

    def checked_clone(value):
        copy = clone(value)
        assert _constants(copy) == _constants(value), "pass the inner tuple to a function that holds the branch"
        return copy

    monkeypatch.setattr(code_generator, "_clone_triton_value", checked_clone)


def activate(name, monkeypatch, compiling):
    if name == "gfx942" and triton.__version__.startswith("3.4."):
        pytest.skip("compiling for gfx942 without the GPU needs Triton 3.5")
    recorder, run = Recorder(name), triton.JITFunction.run
    triton.runtime.driver.set_active(recorder)
    if triton.__version__.startswith(("3.5.", "3.6.")):
        _refuse_garbled_constants(monkeypatch)
    if not compiling:
        recorder.device = -next(_handles)  # for which Triton has no kernel yet
        stand_in = property(
            lambda function: _UncompiledKernel, lambda function, real: vars(function).update(compile=real)
        )
        monkeypatch.setattr(triton.JITFunction, "compile", stand_in, raising=False)

    def recording_run(*args, **kwargs):
        recorder.looked_up.append(run(*args, **kwargs))
        return recorder.looked_up[-1]

    monkeypatch.setattr(triton.JITFunction, "run", recording_run)
    for module in runtime_modules("operation") + runtime_modules("precompile"):
        monkeypatch.setattr(module, "uses_triton", lambda backend, device: backend != "torch")
    for module in runtime_modules("gpu"):
        module.device_properties.cache_clear()
        module.cuda_arch.cache_clear()
    forget_plans()
    return recorder
