"""Fetch other projects' kernels into an ignored folder, and load the Triton ones without their frameworks."""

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
        "sglang/kernels/ops/kvcache/triton_store_cache.py",
        "sglang/kernels/ops/kvcache/cache_move.py",
        "sglang/kernels/ops/kvcache/mla_buffer.py",
        "sglang/kernels/ops/kvcache/paged_rows.py",
        "sglang/kernels/ops/quantization/act_quant_triton.py",
        "sglang/kernels/ops/quantization/dsa_quant_k_cache.py",
        "sglang/kernels/ops/quantization/fp4_fake_quant.py",
        "sglang/test/kernels/deepseek_v4/dsv41_kv_quant_reference.py",
        "sglang/kernels/ops/attention/dsa/dequant_k_cache.py",
        "sglang/kernels/ops/attention/dsa/transform_index.py",
        "sglang/kernels/ops/attention/dsa/triton_sparse_mla.py",
        "sglang/kernels/ops/attention/dsa/triton_sparse_mla_decode.py",
        "sglang/kernels/ops/attention/dsa/triton_sparse_mla_prefill.py",
        "sglang/kernels/ops/mamba/causal_conv1d_triton.py",
    ],
    "vllm==0.35.0": [
        "vllm/v1/attention/ops/triton_reshape_and_cache_flash.py",
        "vllm/v1/attention/ops/triton_attention_helpers.py",
        "vllm/v1/attention/ops/triton_unified_attention.py",
        "vllm/v1/attention/backends/mla/sparse_utils.py",
        "vllm/model_executor/layers/mamba/ops/causal_conv1d.py",
        "vllm/models/deepseek_v4/common/ops/cache_utils.py",
        "vllm/models/deepseek_v41/common/ops/cache_utils.py",
        # For `cuda_peers.py`.
        "vllm/_C_stable_libtorch.abi3.so",
        "vllm/_flashmla_C.abi3.so",
        "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
        "vllm/third_party/flashmla/",
        "vllm/third_party/deep_gemm/",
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
                    wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith(tuple(files))])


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


def _has_pdl():
    return torch.cuda.get_device_capability() >= (9, 0)


def _sglang_arch():
    capability = torch.cuda.get_device_capability()
    return SimpleNamespace(
        hip=None, cuda=SimpleNamespace(capability=capability), is_sm_at_least=lambda major: capability[0] >= major
    )


_IMPORTED_FILES = (
    ".paged_rows",
    ".triton_sparse_mla",
    ".fp4_fake_quant",
    "deepseek_v4.common.ops.cache_utils",
    ".triton_attention_helpers",
)
# What these files take from their frameworks, as it is on an NVIDIA GPU. Any other import gets a mock.
_IMPORTS = {
    "triton": triton,
    "tl": triton.language,
    "is_hip": _no,
    "is_xpu": _no,
    "is_fp8_fnuz": _no,
    "is_cpu": _no,
    "is_gfx95_supported": _no,
    "can_use_set_mla_kv_buffer": _no,  # which is a CUDA kernel
    "is_arch_support_pdl": _has_pdl,
    "current_arch": _sglang_arch,
    "get_device_core_count": lambda index: torch.cuda.get_device_properties(index).multi_processor_count,
    "fp8_ds_mla_row_width": lambda latent, rope: 656,
    "is_quantized_kv_cache": lambda name: name.startswith("fp8"),
    "cdiv": triton.cdiv,
    "PAD_SLOT_ID": -1,
    "NULL_BLOCK_ID": 0,
    "aiter_can_use_preshuffle_paged_mqa": _no,
    "FP8_DTYPE": torch.float8_e4m3fn,
    "get_fp8_min_max": lambda: (-448.0, 448.0),
    "current_platform": SimpleNamespace(
        is_rocm=_no,
        is_xpu=_no,
        is_cpu=_no,
        is_arch_support_pdl=_has_pdl,
        is_device_capability_family=lambda family: torch.cuda.get_device_capability()[0] == family // 10,
        has_device_capability=lambda wanted: torch.cuda.get_device_capability() >= divmod(wanted, 10),
        fp8_dtype=lambda: torch.float8_e4m3fn,
        capabilities=SimpleNamespace(supports_triton=True),
    ),
    "envs.VLLM_BATCH_INVARIANT": False,
    "KVQuantMode.NONE": 0,
    "VllmTritonJitKernel": list,  # any base class that can be subscripted
    "kernel_launcher": _launch_declared,
    "dispatch": _unchanged,
    "deprecate_kwarg": lambda *arguments, **options: _unchanged,
    "fla_cache_autotune": triton.autotune,
    "autotune_cache_kwargs": {},
    "IS_AMD": False,
    "input_guard": lambda function=None, **options: function or _unchanged,
}


def vllm_v4_write(cache, slots, rows):
    """To pages in the format `"v4"` or `"v41"`, which it tells by their width."""
    write = load("deepseek_v41/common/ops/cache_utils.py").quantize_and_insert_k_cache
    write(rows, cache, slots, cache.shape[1], bytes_per_token=cache.shape[2])


def vllm_v4_read(cache, page_table, lengths):
    """The rows of each request's pages, in those formats or `"v41_fp4"`."""
    out = torch.empty(len(page_table), page_table.shape[1] * cache.shape[1], 512, dtype=torch.bfloat16, device="cuda")
    read = load("deepseek_v41/common/ops/cache_utils.py").dequantize_and_gather_k_cache_triton
    read(out, cache, lengths, None, page_table, cache.shape[1], 0, max_gather_len=out.shape[1])
    return out


def vllm_paged_attention(q, k_cache, v_cache, page_table, lengths, cu_seqlens, longest, scale):
    """Causal, with the scratch for split-K that its back end gives it. `scale` is that of an fp8 cache, or None."""
    out, few_requests, splits = torch.empty_like(q), 128 // k_cache.shape[2], 16
    sums = q.new_empty(few_requests, q.shape[1], splits, q.shape[2], dtype=torch.float32)
    maxima, totals = sums.new_empty(2, *sums.shape[:3])
    load("triton_unified_attention.py").unified_attention(
        q, k_cache, v_cache, out, cu_seqlens, longest[0], lengths, longest[1], q.shape[2] ** -0.5, True, (-1, -1),
        page_table, 0, None, scale, scale, few_requests, splits, sums, maxima, totals,
        kv_quant_mode=int(scale is not None),
    )  # fmt: skip
    return out


@cache
def load(name):
    """The fetched module whose path ends with `name`."""
    (path,) = (FOLDER / file for files in FILES.values() for file in files if file.endswith(name))
    stub = MagicMock(**_IMPORTS)

    def import_or_stub(module, *arguments):
        if module.endswith(_IMPORTED_FILES):
            return load(module.replace(".", "/") + ".py")
        if module.partition(".")[0] in ("sglang", "vllm", "fla", "einops", "causal_conv1d"):
            return stub
        return __import__(module, *arguments)

    spec = importlib.util.spec_from_file_location(
        "peer_" + "_".join(path.relative_to(FOLDER).with_suffix("").parts), path
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__builtins__ = __builtins__ | {"__import__": import_or_stub}
    spec.loader.exec_module(module)
    return module
