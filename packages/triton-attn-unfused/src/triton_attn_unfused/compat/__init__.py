"""Other projects' names for these operations, with their parameter names, in a module for each project."""

from . import colossalai, flash_mla, sglang
from .colossalai import self_attention_compute_using_triton, self_attention_forward_without_fusion

__all__ = [
    "colossalai",
    "flash_mla",
    "self_attention_compute_using_triton",
    "self_attention_forward_without_fusion",
    "sglang",
]
