"""Choose the top k token positions for sparse attention, and map them to the slots of a paged KV cache."""

from . import compat, reference
from ._compact import compact
from ._expand_groups import expand_groups
from ._lookup import lookup
from ._runtime.precompile import precompile
from ._topk import topk, topk_slots

__all__ = ["compact", "compat", "expand_groups", "lookup", "precompile", "reference", "topk", "topk_slots"]
__version__ = "0.2.0"
