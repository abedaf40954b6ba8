"""The paged fp8 index-key cache of DeepSeek sparse attention.

A cache is uint8 `[pages, page_size * (head_dim + 4)]`. A page holds all its fp8 keys, then all its float32
scales, byte for byte as SGLang and vLLM lay it out on CUDA.
"""

from . import compat, reference
from ._gather import gather
from ._layout import allocate
from ._move import move
from ._quantize import quantize, quantize_store
from ._runtime.precompile import precompile
from ._scores import packed_scores, scores
from ._store import store

__all__ = [
    "allocate",
    "compat",
    "gather",
    "move",
    "packed_scores",
    "precompile",
    "quantize",
    "quantize_store",
    "reference",
    "scores",
    "store",
]
__version__ = "0.2.0"
