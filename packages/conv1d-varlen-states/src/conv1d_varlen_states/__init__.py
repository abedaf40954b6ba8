"""Causal conv1d over packed sequences, and the states that carry it from one chunk to the next."""

from . import compat, reference
from ._last_states import last_states
from ._pool import causal_conv1d, update_states
from ._runtime.precompile import precompile
from ._varlen_conv1d import varlen_conv1d

__all__ = ["causal_conv1d", "compat", "last_states", "precompile", "reference", "update_states", "varlen_conv1d"]
__version__ = "0.2.0"
