"""Other projects' Triton kernels, fetched into an ignored folder and loaded without their frameworks."""

import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton

FOLDER = Path(__file__).resolve().parents[3] / ".peers"
FILES = {
    "sglang==1.0.1": [
        "sglang/kernels/ops/kvcache/dsa_index_k_cache.py",
        "sglang/kernels/ops/attention/dsa/transform_index.py",
    ],
    "vllm==0.35.0": [
        "vllm/v1/attention/ops/triton_reshape_and_cache_flash.py",
        "vllm/v1/attention/backends/mla/sparse_utils.py",
    ],
    "fla-core==0.6.0": ["fla/modules/causal_conv1d/ops.py"],
    "causal-conv1d==1.7.0": ["causal_conv1d/causal_conv1d_varlen.py"],
}


def fetch():
    # causal-conv1d has only an sdist. These make it build a wheel of its Python files alone.
    environment = os.environ | {"CAUSAL_CONV1D_SKIP_CUDA_BUILD": "TRUE", "CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}
    for requirement, files in FILES.items():
        if not all((FOLDER / file).exists() for file in files):
            with tempfile.TemporaryDirectory() as folder:
                pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
                subprocess.run([*pip, "--wheel-dir", folder, requirement], env=environment, check=True)
                with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                    wheel.extractall(FOLDER, files)


def _launch_declared(method):
    """Stands in for vLLM's decorator on methods that return a grid and arguments instead of launching."""

    def launch(self, *args, **kwargs):
        grid, arguments = method(self, *args, **kwargs)
        for name, value in inspect.signature(method).bind(self, *args, **kwargs).arguments.items():
            for parameter in {name, f"{name}_ptr"} & set(self.kernel.arg_names):
                arguments.setdefault(parameter, value)
        self.kernel[grid](**arguments)

    return launch


def _unchanged(function):
    return function


def _no(*arguments):
    return False


# What these files take from their frameworks, as it is on an NVIDIA GPU. Any other import gets a mock.
_IMPORTS = {
    "triton": triton,
    "tl": triton.language,
    "is_hip": _no,
    "is_xpu": _no,
    "is_fp8_fnuz": _no,
    "is_quantized_kv_cache": _no,
    "aiter_can_use_preshuffle_paged_mqa": _no,
    "FP8_DTYPE": torch.float8_e4m3fn,
    "get_fp8_min_max": lambda: (-448.0, 448.0),
    "current_platform": SimpleNamespace(is_rocm=_no, is_xpu=_no),
    "VllmTritonJitKernel": list,  # any base class that can be subscripted
    "kernel_launcher": _launch_declared,
    "dispatch": _unchanged,
    "input_guard": lambda function=None, **options: function or _unchanged,
}


@cache
def load(name):
    """The fetched module whose path ends with `name`."""
    (path,) = (FOLDER / file for files in FILES.values() for file in files if file.endswith(name))

    def import_or_stub(module, *arguments):
        if module.partition(".")[0] in ("sglang", "vllm", "fla", "einops"):
            return MagicMock(**_IMPORTS)
        return __import__(module, *arguments)

    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__builtins__ = __builtins__ | {"__import__": import_or_stub}
    spec.loader.exec_module(module)
    return module
