"""A drop-in replacement for LightLLM's kernel that writes to a KV cache. It calls `scatter`."""

import torch

from .._runtime.compat import renaming
from .._scatter import scatter

__all__ = ["destindex_copy_kv"]


@renaming(cache="Out", slots="DestLoc", src="K")
def destindex_copy_kv(K: torch.Tensor, DestLoc: torch.Tensor, Out: torch.Tensor) -> None:
    """Write each token's row to its slot: `Out[DestLoc] = K`.

    Args:
        K: `[tokens, heads, dim]` or `[tokens, dim]`. It must have the cache's dtype.
        DestLoc: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        Out: the cache, `[slots, heads, dim]` or `[slots, dim]`, in any dtype.
    """
    scatter(Out, DestLoc, K)
