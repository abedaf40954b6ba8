"""A drop-in replacement for ColossalAI's kernel that writes to a KV cache. It calls `scatter`."""

import torch

from .._runtime.checks import FLOAT_DTYPES, check_tensor
from .._runtime.compat import renaming
from .._scatter import scatter

__all__ = ["copy_kv_cache_to_dest"]


@renaming(cache="out", slots="dest_index_ptr", src="k_ptr")
def copy_kv_cache_to_dest(k_ptr: torch.Tensor, dest_index_ptr: torch.Tensor, out: torch.Tensor) -> None:
    """Write each token's row to its slot: `out[dest_index_ptr] = k_ptr`.

    Args:
        k_ptr: `[tokens, heads, dim]` or `[tokens, dim]`, in the cache's dtype. The two dtypes may differ if both are
            among float16, bfloat16 and float32. The cast then takes another launch and a temporary tensor.
        dest_index_ptr: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        out: the cache, `[slots, heads, dim]` or `[slots, dim]`, in any dtype.
    """
    check_tensor("k_ptr", k_ptr)
    check_tensor("out", out)
    if k_ptr.dtype != out.dtype and k_ptr.dtype in FLOAT_DTYPES and out.dtype in FLOAT_DTYPES:
        k_ptr = k_ptr.detach().to(out.dtype)
    scatter(out, dest_index_ptr, k_ptr)
