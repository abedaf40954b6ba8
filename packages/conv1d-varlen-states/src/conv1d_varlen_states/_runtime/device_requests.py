# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""How a kernel finds the requests in a packed batch. Importing this needs Triton."""

import triton
import triton.language as tl

from .device_functions import load_entry


@triton.jit
def request_span(cu_seqlens, request, exists, total):
    """A request's first packed row, the one past its last, and whether they lie in order within `total`."""
    entry_ptr = cu_seqlens.ptr + request.to(tl.int64) * cu_seqlens.stride
    start = tl.load(entry_ptr, mask=exists, other=-1)
    end = tl.load(entry_ptr + cu_seqlens.stride, mask=exists, other=-1)
    return start, end, (start >= 0) & (start <= end) & (end <= total)


@triton.jit
def find_owner(cu_seqlens, num_requests, row, total):
    """The request that owns each packed row, that request's first row, and whether there is such a request."""
    # Bisect for the last request that starts at or before the row. It stays in range whatever the entries hold.
    request = (row * 0).to(tl.int32)
    candidates = num_requests
    while candidates > 1:
        half = candidates // 2
        start = load_entry(cu_seqlens, (request + half).to(tl.int64))
        request = tl.where(start <= row, request + half, request)
        candidates -= half
    start, end, in_order = request_span(cu_seqlens, request, request < num_requests, total)
    return request, start, in_order & (start <= row) & (row < end)
