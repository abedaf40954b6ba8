"""Where a token lies, in packed sequences or in a batch of equally long ones, and which sequence it belongs to."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.checks import slot_to_skip
from .._runtime.device_functions import (
    FreeWidthMatrix,
    Indices,
    free_width_matrix,
    indices_group,
    is_real,
    load_entry,
    rounded_to,
)
from .._runtime.device_requests import find_owner, request_span
from .._runtime.plan import Unspecialized, pointer
from .._runtime.sizes import where


class Tokens(NamedTuple):
    ptr: Any
    token_stride: int
    channel_stride: int
    row_stride: int  # packed sequences are a batch of one row
    plane_stride: int
    PLANE: int  # if not 0, the channels are split into planes of this many


class States(NamedTuple):
    ptr: Any
    sequence_stride: int
    channel_stride: int
    step_stride: int


class Sequences(NamedTuple):
    slots: Indices | None  # without them, sequence i has slot i
    cu_seqlens: Indices | None  # without them, sequence i is row i
    tokens: Unspecialized  # in a row
    total: Unspecialized
    num_slots: Unspecialized
    skip_slot: Unspecialized
    ids: FreeWidthMatrix | None  # `[batch, seqlen]`. A token reads only those of its own id, and none if it is negative


def tokens_group(tensor: torch.Tensor, packed: bool, view: Any = None) -> Tokens:
    """Of `[tokens, dim]` if `packed`, and otherwise of `[batch, dim]` or `[batch, dim, seqlen]`."""
    first, channel_stride = tensor.stride(0), tensor.stride(1)
    if packed:
        return Tokens(pointer(tensor, view), first, channel_stride, 0, 0, 0)
    # The stride of a single token may be anything, and an odd one would hide that its channels are aligned.
    token_stride = where(tensor.shape[2] == 1, 0, tensor.stride(2)) if tensor.ndim == 3 else 0
    return Tokens(pointer(tensor, view), token_stride, channel_stride, first, 0, 0)


def planes_group(tensor: torch.Tensor) -> Tokens:
    """Of packed sequences as `[planes, tokens, channels of a plane]`."""
    return Tokens(pointer(tensor), tensor.stride(1), tensor.stride(2), 0, tensor.stride(0), tensor.shape[2])


def states_group(tensor: torch.Tensor | None, view: Any = None) -> States | None:
    return None if tensor is None else States(pointer(tensor, view), *tensor.stride())


def sequences_group(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    *,
    pool: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    skip_slot: int | None = None,
    ids: torch.Tensor | None = None,
) -> Sequences:
    if cu_seqlens is None:
        total, tokens = x.shape[0], x.shape[2] if x.ndim == 3 else 1
    else:
        total, tokens = cu_seqlens.shape[0] - 1, x.shape[0]
    return Sequences(
        slots=indices_group(slots),
        cu_seqlens=indices_group(cu_seqlens),
        tokens=tokens,
        total=total,
        num_slots=total if pool is None else pool.shape[0],
        skip_slot=slot_to_skip(skip_slot),
        ids=free_width_matrix(ids),
    )


@triton.jit
def token_ptr(tensor, row, token, channel):
    """All three indices are int64."""
    if tensor.PLANE:
        offset = channel // tensor.PLANE * tensor.plane_stride + channel % tensor.PLANE * tensor.channel_stride
    else:
        offset = channel * tensor.channel_stride
    return tensor.ptr + (row * tensor.row_stride + token * tensor.token_stride) + offset


@triton.jit
def sequence_and_first_channel(program, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    """For a program that takes a tile of one sequence's channels."""
    CHANNEL_TILES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    return (program // CHANNEL_TILES).to(tl.int64), (program % CHANNEL_TILES).to(tl.int64) * CHANNELS


@triton.jit
def find_sequence(sequences, sequence):
    """A sequence's row, first token and length, which is 0 if it lies outside `x`."""
    if sequences.cu_seqlens is None:
        row, start, length = sequence, sequence * 0, sequence * 0 + sequences.tokens
    else:
        start, end, in_order = request_span(sequences.cu_seqlens, sequence, True, sequences.tokens)
        row, length = sequence * 0, tl.where(in_order, end - start, 0)
    return row, start.to(tl.int64), length.to(tl.int64)


@triton.jit
def find_span(sequences, row, token):
    """The start and end of a token's sequence, and whether it has one with a real slot.

    If not, `end` is still past the token, and no token between them has one either.
    """
    if sequences.cu_seqlens is None:
        sequence, start, end = row, token * 0, token * 0 + sequences.tokens
        owned = (token >= 0) & (token < end)
    else:
        sequence, start, owned = find_owner(sequences.cu_seqlens, sequences.total, token, sequences.tokens)
        end = request_span(sequences.cu_seqlens, sequence, sequence < sequences.total, sequences.tokens)[1]
        start, end = start.to(tl.int64), end.to(tl.int64)
        end = tl.where(start > token, start, tl.where(end > token, end, sequences.tokens))
    if sequences.slots is not None:
        slot = load_entry(sequences.slots, sequence.to(tl.int64), mask=owned, other=-1)
        owned = is_real(slot, sequences.num_slots, sequences.skip_slot)
    return start, end, owned


@triton.jit
def no_span():
    """An empty span, which makes the first `follow_span` search."""
    return tl.full((), 0, tl.int64), tl.full((), 0, tl.int64), tl.full((), False, tl.int1)


@triton.jit
def follow_span(sequences, span, row, token):
    """Keep an earlier token's `span` if it covers `token` too. A search is a quarter of a block's instructions."""
    if sequences.cu_seqlens is None or token >= span[1]:
        span = find_span(sequences, row, token)
    return span


@triton.jit
def load_ids(ids, row, token, wanted):
    return tl.load(ids.ptr + row * ids.row_stride + token * ids.column_stride, mask=wanted, other=-1)


@triton.jit
def in_dtype(tokens, dtype: tl.constexpr):
    if tokens.dtype != dtype:
        tokens = rounded_to(tokens.to(tl.float32), dtype)
    return tokens


@triton.jit
def as_float32(tokens, KEPT_AS: tl.constexpr):
    """Round each of a tuple of tokens to `KEPT_AS`, then widen it."""
    widened = ()
    for i in tl.static_range(len(tokens)):
        widened += (in_dtype(tokens[i], KEPT_AS).to(tl.float32),)
    return widened
