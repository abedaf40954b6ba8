"""Drop-in replacements for other projects' attention functions, in one module for each project."""

from . import colossalai as colossalai
from . import flash_attn as flash_attn
from . import flash_mla as flash_mla
from . import sglang as sglang
from .colossalai import self_attention_compute_using_triton, self_attention_forward_without_fusion

# Without the modules, which a star import would put in place of the projects themselves.
__all__ = [
    "self_attention_compute_using_triton",
    "self_attention_forward_without_fusion",
]
