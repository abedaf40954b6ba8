"""Write each request's new keys and values after its context, as `flash_attn_with_kvcache` does before it attends."""

import triton
import triton.language as tl

from ..._runtime.device_functions import load_entry, wait_for_earlier_kernels
from ..._runtime.device_pages import slot_offsets
from ..vectors import vector_pointers
from .tasks import Task, head_starts, load_pages, slots_in


@triton.jit
def _copy_vector(cache, head_ptr, slot, new, request, token, kv_head, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK).to(tl.int64)
    is_copied = tl.where(slot >= 0, column < cache.DIM, False)
    vector = tl.load(vector_pointers(new, request, token, kv_head) + column * new.dim_stride, mask=is_copied)
    row_ptr = head_ptr + slot_offsets(slot, cache.pages)
    tl.store(row_ptr + column * cache.dim_stride, vector, mask=is_copied)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def paged_append_kernel(problem, lengths, k, v, tokens, capacity, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    kv_head, rest = (tl.program_id(0) % problem.kv_heads).to(tl.int64), tl.program_id(0) // problem.kv_heads
    token, request = (rest % tokens).to(tl.int64), (rest // tokens).to(tl.int64)
    length = load_entry(lengths, request)
    position = (tl.minimum(tl.maximum(length, -tokens), capacity) + token).to(tl.int32)
    row = Task(request, first_query=0, q_len=0, offset=0, shift=0, start=0, end=capacity, tile=0, splits=0, partial=0)
    k_ptr, v_ptr = head_starts(problem, row, kv_head)
    slot = slots_in(load_pages(problem, row, position), problem, row, position)
    _copy_vector(problem.k_cache, k_ptr, slot, k, request, token, kv_head, BLOCK)
    _copy_vector(problem.v_cache, v_ptr, slot, v, request, token, kv_head, BLOCK)
