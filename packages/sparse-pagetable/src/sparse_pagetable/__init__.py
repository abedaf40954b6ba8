"""Pick the token positions that sparse attention reads, and map them to cache slots."""

from . import compat, reference
from ._compact import compact
from ._expand_groups import expand_groups
from ._lookup import lookup
from ._runtime.precompile import precompile
from ._topk import topk, topk_slots

__all__ = ["compact", "compat", "expand_groups", "lookup", "precompile", "reference", "topk", "topk_slots"]
__version__ = "0.2.0"
