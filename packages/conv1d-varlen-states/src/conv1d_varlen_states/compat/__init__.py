"""Drop-in replacements for the causal conv1d functions of causal-conv1d, vLLM and SGLang.

Import them from `compat.causal_conv1d`, `compat.vllm` or `compat.sglang`. `causal_conv1d_varlen_states` and its `_ref`
can also be imported from `compat` itself, as in version 0.1.0.
"""

from . import causal_conv1d as causal_conv1d
from . import sglang as sglang
from . import vllm as vllm
from .causal_conv1d import causal_conv1d_varlen_states, causal_conv1d_varlen_states_ref

# Without the modules, which a star import would put in place of the projects themselves.
__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
