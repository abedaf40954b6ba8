"""Triton kernels that quantise, store, read and score the index keys of DeepSeek sparse attention.

A cache is uint8 `[pages, page_size * (head_dim + 4)]`, and its shape gives the page size. A page holds all its fp8
keys, and then all their float32 scales, byte for byte as in SGLang and vLLM on CUDA. vLLM's shape,
`[pages, page_size, head_dim + 4]`, and DeepGEMM's, `[pages, page_size, 1, head_dim + 4]`, mean the same bytes, and
every function takes all three. Slot s is token `s % page_size` of page `s // page_size`.

Each page must be contiguous and 4-byte aligned, but pages may have gaps between them. `page_size * head_dim` must be a
multiple of 4. A cache may have more than 2^31 bytes, but a page has at most 2^30.
"""

from . import compat, reference
from ._gather import gather
from ._move import move
from ._pages import allocate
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
