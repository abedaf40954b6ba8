"""The causal conv1d states of packed sequences."""

from . import compat, reference
from ._last_states import last_states

__all__ = ["compat", "last_states", "reference"]
__version__ = "0.1.0"
