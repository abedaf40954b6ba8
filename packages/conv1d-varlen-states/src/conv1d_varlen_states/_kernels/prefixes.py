"""A sequence's first tokens, which read its initial state, for the convolution without a pool and its gradients."""

import triton
import triton.language as tl

from .tokens import find_sequence, load_ids, sequence_and_first_channel, token_ptr


@triton.jit
def find_prefix(sequences, program, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    """The sequence and channels of a program that takes a prefix, and that sequence's row, start and length."""
    sequence, first_channel = sequence_and_first_channel(program, DIM, CHANNELS)
    row, start, length = find_sequence(sequences, sequence)
    return sequence, first_channel + tl.arange(0, CHANNELS), row, start, length


@triton.jit
def reads(sequences, row, length, position, earlier):
    """Whether a position of a sequence exists, and reads an earlier one. The state has the id of the first token."""
    does_read = (position >= 0) & (position < length)
    if sequences.ids is not None:
        own = load_ids(sequences.ids, row, position, does_read)
        does_read = (own >= 0) & (load_ids(sequences.ids, row, tl.maximum(earlier, 0), does_read) == own)
    return does_read


@triton.jit
def prefix_inputs(sequences, x, initial, conv, sequence, channel, row, start, length, position):
    """What each tap reads for one position of a sequence."""
    state_ptr = initial.ptr + sequence * initial.sequence_stride + channel * initial.channel_stride
    inputs = ()
    for back in tl.static_range(conv.HISTORY, -1, -conv.DILATION):
        read = position - back
        wanted = tl.where(reads(sequences, row, length, position, read), channel < conv.DIM, False)
        token = tl.load(token_ptr(x, row, start + read, channel), mask=tl.where(read >= 0, wanted, False), other=0)
        column_ptr = state_ptr + (read + conv.HISTORY) * initial.step_stride
        column = tl.load(column_ptr, mask=tl.where(read < 0, wanted, False), other=0)
        inputs += (tl.where(read < 0, column, token).to(tl.float32),)
    return inputs
