# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Where a slot lies in a flat or paged cache. Importing this needs Triton."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .plan import Unspecialized


class Pages(NamedTuple):
    """With constant strides a row's address takes one instruction, and a division only if there are gaps."""

    num_slots: Unspecialized
    PAGE_SIZE: int
    SLOT_STRIDE: int
    PAGE_GAP: int  # from where a page's next slot would lie to the next page


def pages_of(cache: torch.Tensor, paged: bool, words: int = 1) -> Pages:
    """Its strides count `words` for each element."""
    if not paged:
        return Pages(cache.shape[0], 1, cache.stride(0) * words, 0)
    return pages_with(cache.shape[0], cache.stride(0) * words, cache.shape[1], cache.stride(1) * words)


def pages_with(num_pages: int, page_stride: int, page_size: int, slot_stride: int) -> Pages:
    if page_size <= 1:
        return Pages(num_pages * page_size, 1, page_stride, 0)
    return Pages(num_pages * page_size, page_size, slot_stride, page_stride - page_size * slot_stride)


@triton.jit
def unsigned(slot):
    """The slot as an unsigned integer, which divides faster. A negative one gives a wrong address, which is masked."""
    return slot.to(tl.uint32 if slot.dtype == tl.int32 else tl.uint64)


@triton.jit
def slot_offsets(slot, pages):
    offset = slot.to(tl.int64) * pages.SLOT_STRIDE
    if pages.PAGE_GAP != 0:
        offset += (unsigned(slot) // pages.PAGE_SIZE).to(tl.int64) * pages.PAGE_GAP
    return offset
