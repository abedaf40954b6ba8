"""`out[token] = cache[slots[token]]`, times a scale if there is one, or zeros for padding."""

import torch
import triton
import triton.language as tl

from .._gather import gather_op
from .._runtime.device_axes import merged_axes, unravel
from .._runtime.device_chunks import tile_chunks, word_offsets
from .._runtime.device_fp8 import decode
from .._runtime.device_functions import is_real, rounded_to, wait_for_earlier_kernels
from .._runtime.device_pages import slot_offsets
from .._runtime.device_scales import head_scales, scaling_of
from .._runtime.plan import Launch, pointer
from .._runtime.scales import Scale
from .copies import describe_copy
from .tiles import NUM_WARPS


@triton.jit(do_not_specialize=["slots_ptr", "tokens"])
def gather_kernel(
    cache_ptr, pages, cache_strides, slots_ptr, slots_axes, out_ptr, out_axes, out_strides, tokens, chunks, scaling,
    RUN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAP)
    token, head, chunk = tile_chunks(tl.program_id(0), chunks)
    slot = tl.load(slots_ptr + unravel(token, slots_axes), mask=token < tokens, other=-1)
    real = is_real(slot, pages.num_slots)
    source = word_offsets(slot_offsets(slot, pages), head, chunk, cache_strides, chunks)
    if scaling is None:
        words = tl.load(cache_ptr + source, mask=real[:, None], other=0)
    else:
        codes = tl.load(tl.max_contiguous(cache_ptr + source, (1, RUN)), mask=real[:, None], other=0)
        values = decode(codes, scaling.FORMAT) * tl.where(real, head_scales(scaling, head), 0)[:, None]
        words = rounded_to(values, out_ptr.dtype.element_ty)
    target = word_offsets(unravel(token, out_axes), head, chunk, out_strides, chunks)
    tl.store(out_ptr + target, words, mask=(token < tokens)[:, None])


@gather_op.plan
def plan_gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    paged: bool,
    scale: Scale,
    cache_dtype: torch.dtype | None,
    out: torch.Tensor,
) -> Launch:
    copy = describe_copy(cache, out, paged, scale)
    out_strides = [stride * copy.words_per_element for stride in out.stride()]
    slots_axes, out_axes = merged_axes(slots.shape, slots.stride(), out_strides)
    return Launch(
        gather_kernel,
        copy.programs(slots.numel()),
        cache_ptr=pointer(cache, copy.cache_word),
        pages=copy.pages,
        cache_strides=copy.cache_strides,
        slots_ptr=slots,
        slots_axes=slots_axes,
        out_ptr=pointer(out, copy.rows_word),
        out_axes=out_axes,
        out_strides=copy.rows_strides,
        tokens=slots.numel(),
        chunks=copy.chunks,
        scaling=scaling_of(scale, cache, cache_dtype),
        # A thread reads as many fp8 values as it writes at once, or they would pass through shared memory.
        RUN=min(copy.chunks.WORDS, 8) if copy.cache_strides.word == 1 else 1,
        num_warps=NUM_WARPS,
    )
