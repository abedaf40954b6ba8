"""Write and read rows of a flat or paged KV cache."""

from . import compat, reference
from ._gather import gather
from ._scatter import scatter, scatter_kv

__all__ = ["compat", "gather", "reference", "scatter", "scatter_kv"]
__version__ = "0.1.0"
