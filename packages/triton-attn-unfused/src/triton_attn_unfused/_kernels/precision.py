"""How float32 is multiplied: in full, or as TF32 where torch's setting allows it."""

import torch

from .._runtime.gpu import cuda_arch
from .._runtime.sizes import on_each_call


def matmul_allows_tf32() -> bool:
    # Unlike `get_float32_matmul_precision`, this reflects that setting and also its successor from torch 2.9.
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def dot_precision(tensor: torch.Tensor, on_tensor_cores: bool = True) -> str:
    """For `tl.dot`. Splitting float32 for tensor cores is more exact than "ieee", which adds products one by one."""
    if tensor.dtype != torch.float32 or on_each_call(matmul_allows_tf32):
        return "tf32"
    if not (on_tensor_cores and cuda_arch(tensor.device) >= 80):
        return "ieee"
    from triton.backends.nvidia.compiler import CUDAOptions

    return "bf16x6" if "bf16x6" in getattr(CUDAOptions, "allowed_dot_input_precisions", ()) else "tf32x3"
