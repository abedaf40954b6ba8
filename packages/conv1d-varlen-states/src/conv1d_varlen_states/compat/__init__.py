"""causal-conv1d's, vLLM's and SGLang's names for these operations, with their parameter names.

Each project has a module. The names beside them were released before the modules were.
"""

from . import causal_conv1d as causal_conv1d
from . import sglang as sglang
from . import vllm as vllm
from .causal_conv1d import causal_conv1d_varlen_states, causal_conv1d_varlen_states_ref

# Without the modules, which a star import would put in place of the projects themselves.
__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
