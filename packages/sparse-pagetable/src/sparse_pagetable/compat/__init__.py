"""SGLang's and vLLM's names for these operations, with their parameter names.

Each project has a module. The names beside them were released before the modules were.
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
