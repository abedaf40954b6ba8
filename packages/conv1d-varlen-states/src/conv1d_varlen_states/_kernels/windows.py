"""The state after each draft token, which SGLang keeps in order to roll back."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import is_real, load_entry, rounded_to
from .._runtime.plan import Unspecialized
from .words import as_words, has_words, store_words


class Windows(NamedTuple):
    ptr: Any
    row_stride: int
    step_stride: int
    channel_stride: int
    column_stride: int
    num_rows: Unspecialized
    IN_WORDS: bool  # see words.py


def windows_group(windows: torch.Tensor | None) -> Windows | None:
    return (
        None if windows is None else Windows._make((windows, *windows.stride(), windows.shape[0], has_words(windows)))
    )


@triton.jit
def store_window(windows, window_rows, sequence, step, first_channel, inputs, wanted, DIM: tl.constexpr):
    """Keep all of a token's `inputs` but the oldest. Without `window_rows`, sequence i has row i."""
    if windows is not None:
        CHANNELS: tl.constexpr = inputs[0].shape[0]
        row = sequence if window_rows is None else load_entry(window_rows, sequence).to(tl.int64)
        window_ptr, words = windows.ptr + row * windows.row_stride + step * windows.step_stride, ()
        wanted &= is_real(row, windows.num_rows)
        channel = first_channel + tl.arange(0, CHANNELS)
        for k in tl.static_range(1, len(inputs)):
            column = rounded_to(inputs[k], windows.ptr.dtype.element_ty)
            if windows.IN_WORDS:
                words += (as_words(column),)
            else:
                offset = channel * windows.channel_stride + tl.full((), k - 1, tl.int64) * windows.column_stride
                tl.store(window_ptr + offset, column, mask=tl.where(wanted, channel < DIM, False))
        if windows.IN_WORDS:
            store_words(window_ptr, words, wanted, first_channel, DIM, CHANNELS)
