"""Depthwise causal conv1d over packed sequences, as in Mamba-style layers, for serving and for training.

A sequence's *state* is its last few tokens, oldest first, which the convolution of its next tokens needs. For serving,
a *pool* keeps the states of all sequences, one in each slot.

The convolutions are tuned for an `x` whose channels are contiguous or, without dilation, whose tokens are. Lay out
`out` and the result's gradient like `x`. Other strides give the same results more slowly.

A sequence with no earlier state is padded with zeros on the left. If an infinite or NaN weight or gradient is
multiplied by that padding, the product may count as either NaN or zero.
"""

from . import compat, reference
from ._last_states import last_states
from ._pool import causal_conv1d, update_states
from ._runtime.precompile import precompile
from ._varlen_conv1d import varlen_conv1d

__all__ = ["causal_conv1d", "compat", "last_states", "precompile", "reference", "update_states", "varlen_conv1d"]
__version__ = "0.2.0"
