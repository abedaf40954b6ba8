"""Other projects' names for these operations, with their parameter names, in a module for each project.

The same name has different parameters in different projects, so only the first release's names are also here.
"""

from . import deep_gemm, sglang, vllm
from .sglang import GetK, GetKAndS, GetS, SetK, SetKAndS, SetS
from .vllm import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache

__all__ = [
    "GetK",
    "GetKAndS",
    "GetS",
    "SetK",
    "SetKAndS",
    "SetS",
    "cp_gather_indexer_k_quant_cache",
    "deep_gemm",
    "indexer_k_quant_and_cache",
    "sglang",
    "vllm",
]
