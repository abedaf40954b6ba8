"""Attention that you can see into: with its probabilities, as three stages, or over a paged or sparse cache."""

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
