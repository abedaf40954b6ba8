"""Other projects' names for these operations, with their parameter names, in a module for each project.

The same name has different parameters in different projects, so only the first release's names are also here.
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
