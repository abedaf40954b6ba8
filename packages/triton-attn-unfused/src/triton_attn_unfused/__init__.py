"""Attention, whole or as three stages that you can see into. Tensors are `[batch, seq, heads, dim]`."""

from . import compat, reference
from ._attention import attention
from ._stages import scores, softmax, weighted_sum

__all__ = ["attention", "compat", "reference", "scores", "softmax", "weighted_sum"]
__version__ = "0.1.0"
