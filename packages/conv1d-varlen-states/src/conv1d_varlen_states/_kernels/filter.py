"""The arithmetic for one token. Every kernel uses it, so that all give the same bits."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._checks import history_len
from .._runtime.device_functions import LOG2_E, Vector, load_entry, vector


class Filter(NamedTuple):
    ptr: Any
    channel_stride: int
    tap_stride: int
    bias: Vector | None
    DIM: int
    WIDTH: int
    DILATION: int
    HISTORY: int  # how far back it reads
    IN_WORDS: bool  # whether a channel's taps are one aligned 64-bit word
    SILU: bool


def filter_group(weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None, dilation: int = 1) -> Filter:
    dim, width = weight.shape
    return Filter(
        ptr=weight,
        channel_stride=weight.stride(0),
        tap_stride=weight.stride(1),
        bias=vector(bias),
        DIM=dim,
        WIDTH=width,
        DILATION=dilation if width > 1 else 1,  # Triton 3.6 cannot compile an `if` that gives only an empty window
        HISTORY=history_len(weight, dilation),
        IN_WORDS=(width, *weight.stride(), weight.element_size()) == (4, 4, 1, 2) and weight.data_ptr() % 8 == 0,
        SILU=activation is not None,
    )


@triton.jit
def load_filter(conv, channel):
    """The weights of each tap, and the bias."""
    taps = ()
    if conv.IN_WORDS:  # the usual filter, four 16-bit taps, is one word. Decode would spend most of its loads on them
        word = tl.load(conv.ptr.to(tl.pointer_type(tl.int64)) + channel, mask=channel < conv.DIM)
        for k in tl.static_range(conv.WIDTH):
            taps += ((word >> (16 * k)).to(tl.int16).to(conv.ptr.dtype.element_ty, bitcast=True).to(tl.float32),)
    else:
        tap_ptr = conv.ptr + channel * conv.channel_stride
        for _ in tl.static_range(conv.WIDTH):
            taps += (tl.load(tap_ptr, mask=channel < conv.DIM).to(tl.float32),)
            tap_ptr += conv.tap_stride
    if conv.bias is None:
        bias = tl.zeros(channel.shape, tl.float32)
    else:
        bias = load_entry(conv.bias, channel, mask=channel < conv.DIM).to(tl.float32)
        bias += 0.0  # turns -0.0 into 0.0, so that skipping a tap gives the same bits as reading a zero
    return taps, bias


@triton.jit
def _weighted_sum(inputs, tap_reads, taps, bias):
    """A tap with a false flag in `tap_reads` is skipped. ptxas predicates its FMA, so no select is needed."""
    total = bias
    for k in tl.static_range(len(taps)):
        added = tl.fma(taps[k], inputs[k], total)
        total = tl.where(tap_reads[k], added, total) if k < len(tap_reads) else added
    return total


@triton.jit
def _root_of_sigmoid(total):
    """A division would spend three more instructions on a range that cannot matter here."""
    return tl.rsqrt(1 + tl.exp2(total * -LOG2_E))


@triton.jit
def filtered(inputs, tap_reads, taps, bias, SILU: tl.constexpr):
    """The result for a float32 input to each tap."""
    total = _weighted_sum(inputs, tap_reads, taps, bias)
    if SILU:
        root = _root_of_sigmoid(total)
        total = total * root * root
    return total


@triton.jit
def sum_gradient(grad, inputs, tap_reads, taps, bias, SILU: tl.constexpr):
    """The gradient of the sum that `filtered` activates, given that of its result."""
    if SILU:
        total = _weighted_sum(inputs, tap_reads, taps, bias)
        root = _root_of_sigmoid(total)
        sigmoid = root * root
        grad *= sigmoid * (1 + total * (1 - sigmoid))
    return grad
