"""Triton kernels that write, read and move the rows of a flat or paged KV cache.

A row is what the cache holds for one token, and a slot is its place. A flat cache is `[slots, *row]`. A paged cache is
`[pages, page_size, *row]`, and its slot s is `cache[s // page_size, s % page_size]`. Pass any other layout, such as
head-major pages, as a permuted view. A cache may have more than 2^31 elements, but a row has at most 2^30.
"""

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
