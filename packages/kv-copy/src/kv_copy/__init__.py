"""Write, read and move rows of a flat or paged KV cache."""

from . import compat, reference
from ._check_slots import check_slots
from ._gather import gather
from ._mla_fp8 import gather_mla_fp8, scatter_mla_fp8
from ._move import move
from ._runtime.precompile import precompile
from ._scatter import scatter, scatter_kv, scatter_mla

__all__ = [
    "check_slots",
    "compat",
    "gather",
    "gather_mla_fp8",
    "move",
    "precompile",
    "reference",
    "scatter",
    "scatter_kv",
    "scatter_mla",
    "scatter_mla_fp8",
]
__version__ = "0.2.0"
