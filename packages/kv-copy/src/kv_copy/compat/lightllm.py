"""LightLLM's name for `scatter`, on the `auto` back end."""

import torch

from .._runtime.compat import renaming
from .._scatter import scatter

__all__ = ["destindex_copy_kv"]


@renaming(cache="Out", slots="DestLoc", src="K")
def destindex_copy_kv(K: torch.Tensor, DestLoc: torch.Tensor, Out: torch.Tensor) -> None:
    """`Out[DestLoc] = K`."""
    scatter(Out, DestLoc, K)
