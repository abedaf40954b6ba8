"""Drop-in replacements for the cache writes of vLLM, ColossalAI and LightLLM, in a module for each project.

All four functions can also be imported from `kv_copy.compat` itself.
"""

from . import colossalai as colossalai
from . import lightllm as lightllm
from . import vllm as vllm
from .colossalai import copy_kv_cache_to_dest
from .lightllm import destindex_copy_kv
from .vllm import concat_and_cache_mla, reshape_and_cache_flash

# Without the modules, which a star import would put in place of the projects themselves.
__all__ = [
    "concat_and_cache_mla",
    "copy_kv_cache_to_dest",
    "destindex_copy_kv",
    "reshape_and_cache_flash",
]
