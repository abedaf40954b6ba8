"""Drop-in replacements for the index-cache functions of DeepGEMM, SGLang and vLLM, in a module for each project.

SGLang's classes and vLLM's two cache functions can also be imported from `nsa_index_cache.compat` itself. The functions
for logits cannot, because DeepGEMM and vLLM use one name with different parameters.
"""

from . import deep_gemm as deep_gemm
from . import sglang as sglang
from . import vllm as vllm
from .sglang import GetK, GetKAndS, GetS, SetK, SetKAndS, SetS
from .vllm import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache

# Without the modules, which a star import would put in place of the projects themselves.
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
