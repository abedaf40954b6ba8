"""ColossalAI's name for `scatter`, on the `auto` back end."""

import torch

from .._runtime.checks import FLOAT_DTYPES, check_tensor
from .._runtime.compat import renaming
from .._scatter import scatter

__all__ = ["copy_kv_cache_to_dest"]


@renaming(cache="out", slots="dest_index_ptr", src="k_ptr")
def copy_kv_cache_to_dest(k_ptr: torch.Tensor, dest_index_ptr: torch.Tensor, out: torch.Tensor) -> None:
    """`out[dest_index_ptr] = k_ptr`. A source of another float dtype is cast first, into a temporary."""
    check_tensor("k_ptr", k_ptr)
    check_tensor("out", out)
    if k_ptr.dtype != out.dtype and k_ptr.dtype in FLOAT_DTYPES and out.dtype in FLOAT_DTYPES:
        k_ptr = k_ptr.detach().to(out.dtype)
    scatter(out, dest_index_ptr, k_ptr)
