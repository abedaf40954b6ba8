"""Drop-in replacements for the top-k and index-conversion kernels of vLLM and SGLang.

Import them from `compat.vllm` or `compat.sglang`. The index conversions can also be imported from `compat` itself, as
in version 0.1.0.
"""

from . import sglang as sglang
from . import vllm as vllm
from .sglang import (
    transform_index_page_table_decode,
    transform_index_page_table_decode_fast,
    transform_index_page_table_decode_ref,
    transform_index_page_table_prefill,
    transform_index_page_table_prefill_fast,
    transform_index_page_table_prefill_ref,
)
from .vllm import triton_convert_req_index_to_global_index

# Without the modules, which a star import would put in place of the projects themselves.
__all__ = [
    "transform_index_page_table_decode",
    "transform_index_page_table_decode_fast",
    "transform_index_page_table_decode_ref",
    "transform_index_page_table_prefill",
    "transform_index_page_table_prefill_fast",
    "transform_index_page_table_prefill_ref",
    "triton_convert_req_index_to_global_index",
]
