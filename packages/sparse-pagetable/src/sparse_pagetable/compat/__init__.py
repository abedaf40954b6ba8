"""SGLang's and vLLM's names for these operations, with their parameter names."""

from ._sglang import (
    transform_index_page_table_decode,
    transform_index_page_table_decode_fast,
    transform_index_page_table_decode_ref,
    transform_index_page_table_prefill,
    transform_index_page_table_prefill_fast,
    transform_index_page_table_prefill_ref,
)
from ._vllm import triton_convert_req_index_to_global_index

__all__ = [
    "transform_index_page_table_decode",
    "transform_index_page_table_decode_fast",
    "transform_index_page_table_decode_ref",
    "transform_index_page_table_prefill",
    "transform_index_page_table_prefill_fast",
    "transform_index_page_table_prefill_ref",
    "triton_convert_req_index_to_global_index",
]
