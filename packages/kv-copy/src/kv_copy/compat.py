"""Other projects' names for these operations, with their parameter names, on the `auto` back end."""

import torch

from ._runtime.checks import check_tensor
from ._runtime.compat import renaming
from ._scatter import scatter

__all__ = ["copy_kv_cache_to_dest", "destindex_copy_kv"]

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


@renaming(cache="out", slots="dest_index_ptr", src="k_ptr")
def copy_kv_cache_to_dest(k_ptr: torch.Tensor, dest_index_ptr: torch.Tensor, out: torch.Tensor) -> None:
    """ColossalAI's `out[dest_index_ptr] = k_ptr`. A source of another float dtype is cast first, into a temporary."""
    check_tensor("k_ptr", k_ptr)
    check_tensor("out", out)
    if k_ptr.dtype != out.dtype and k_ptr.dtype in _CASTABLE and out.dtype in _CASTABLE:
        k_ptr = k_ptr.detach().to(out.dtype)
    scatter(out, dest_index_ptr, k_ptr)


@renaming(cache="Out", slots="DestLoc", src="K")
def destindex_copy_kv(K: torch.Tensor, DestLoc: torch.Tensor, Out: torch.Tensor) -> None:
    """LightLLM's `Out[DestLoc] = K`."""
    scatter(Out, DestLoc, K)
