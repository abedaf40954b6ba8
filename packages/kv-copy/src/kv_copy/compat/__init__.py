"""Other projects' names for these operations, with their parameter names, in a module for each project."""

from . import colossalai, lightllm, vllm
from .colossalai import copy_kv_cache_to_dest
from .lightllm import destindex_copy_kv
from .vllm import concat_and_cache_mla, reshape_and_cache_flash

__all__ = [
    "colossalai",
    "concat_and_cache_mla",
    "copy_kv_cache_to_dest",
    "destindex_copy_kv",
    "lightllm",
    "reshape_and_cache_flash",
    "vllm",
]
