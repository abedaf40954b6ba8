"""Attention in Triton whose probabilities you can read and edit, and attention over paged and sparse KV caches.

Dense attention takes tensors of shape `[batch, seq, heads, dim]`, as flash-attn does. The functions that read a cache
take packed queries, `[queries, heads, dim]`. The manual's page on attention (docs/attention.md) covers what several
functions share: accuracy, gradients, cache formats and the conditions for the fastest kernels.
"""

from . import compat, reference
from ._attention import attention, attention_with_probs
from ._merge import merge
from ._paged import paged_attention, paged_key_mass
from ._runtime.precompile import precompile
from ._sparse import sparse_attention, sparse_attention_with_probs
from ._stages import scores, softmax, weighted_sum
from ._summaries import key_mass, row_stats

__all__ = [
    "attention",
    "attention_with_probs",
    "compat",
    "key_mass",
    "merge",
    "paged_attention",
    "paged_key_mass",
    "precompile",
    "reference",
    "row_stats",
    "scores",
    "softmax",
    "sparse_attention",
    "sparse_attention_with_probs",
    "weighted_sum",
]
__version__ = "0.2.0"
