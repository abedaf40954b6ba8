"""SGLang's and vLLM's names for these operations, with their parameter names."""

from ._sglang import GetK, GetKAndS, GetS, SetK, SetKAndS, SetS
from ._vllm import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache

__all__ = [
    "GetK",
    "GetKAndS",
    "GetS",
    "SetK",
    "SetKAndS",
    "SetS",
    "cp_gather_indexer_k_quant_cache",
    "indexer_k_quant_and_cache",
]
