"""A sequence's state in its pool, for the kernels that update it.

Every kind of update is one rule. Take `KEPT` columns of the old state from column `first`, append the sequence's
tokens, drop `shift` from the front, and write the rest from column 0. Later columns stay as they are.

| | `KEPT` | `first` | `shift` |
| --- | --- | --- | --- |
| ordinary | all columns, or for the engines `width - 1` | 0 | the number of tokens |
| with drafts | what the filter reads | `accepted - 1` | 1 |

A ring is the exception: each token overwrites the oldest column.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime.device_functions import Indices, indices_group, is_real, load_entry
from .._runtime.plan import Unspecialized, pointer
from .tiles import state_steps
from .tokens import Tokens, find_sequence, in_dtype, token_ptr
from .words import moves_in_words


class Pool(NamedTuple):
    ptr: Any
    slot_stride: int
    channel_stride: int
    step_stride: int
    has_initial_state: Indices | None  # None if it is the same for all
    all_have_initial_state: Unspecialized
    source_slots: Indices | None
    accepted: Indices | None
    ring_positions: Indices | None  # where each sequence's next token goes
    DIM: int
    STATE_LEN: int
    KEPT: int
    WRITTEN: int  # the most columns that an update writes
    STEPS: int  # columns of a state in one tile
    IN_WORDS: bool  # see words.py


class Update(NamedTuple):
    row: Any
    start: Any
    length: Any
    served: Any  # false if the sequence is skipped
    continued: Any  # false if zeros stand for the old state
    source_ptr: Any
    target_ptr: Any
    first: Any
    shift: Any


def pool_group(
    pool: torch.Tensor,
    x: Tokens,
    has_initial_state: bool | torch.Tensor,
    *,
    kept: int | None = None,
    source_slots: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    ring_positions: torch.Tensor | None = None,
) -> Pool:
    _, dim, state_len = pool.shape
    kept = state_len if kept is None else kept
    written = kept if accepted is None else state_len
    # Words are written whole, and with two slots their unchanged columns would come from the wrong one.
    in_words = ring_positions is None and (source_slots is None or accepted is None)
    for_all = isinstance(has_initial_state, bool)
    return Pool(
        ptr=pointer(pool, x.ptr.view),
        slot_stride=pool.stride(0),
        channel_stride=pool.stride(1),
        step_stride=pool.stride(2),
        has_initial_state=None if isinstance(has_initial_state, bool) else indices_group(has_initial_state),
        all_have_initial_state=has_initial_state if for_all else None,
        source_slots=indices_group(source_slots),
        accepted=indices_group(accepted),
        ring_positions=indices_group(ring_positions),
        DIM=dim,
        STATE_LEN=state_len,
        KEPT=kept,
        WRITTEN=written,
        STEPS=state_steps(written),
        IN_WORDS=in_words and moves_in_words(pool, x),
    )


@triton.jit
def _in_ring(position, STATE_LEN: tl.constexpr):
    return (position % STATE_LEN + STATE_LEN) % STATE_LEN


@triton.jit
def find_update(pool, sequences, sequence):
    slot = sequence if sequences.slots is None else load_entry(sequences.slots, sequence).to(tl.int64)
    row, start, length = find_sequence(sequences, sequence)
    served = (length > 0) & is_real(slot, sequences.num_slots, sequences.skip_slot)
    if pool.has_initial_state is None:
        continued = pool.all_have_initial_state != 0
    else:
        continued = load_entry(pool.has_initial_state, sequence) != 0
    source, first, shift = slot, length * 0, length
    if pool.source_slots is not None:
        source = load_entry(pool.source_slots, sequence).to(tl.int64)
        continued &= is_real(source, sequences.num_slots, sequences.skip_slot)
    if pool.accepted is not None:
        ROOM: tl.constexpr = pool.STATE_LEN - pool.KEPT + 1
        accepted = tl.where(continued, load_entry(pool.accepted, sequence), 1).to(tl.int64)
        served &= (length <= ROOM) & (accepted >= 1) & (accepted <= ROOM)
        first, shift = accepted - 1, first + 1
    if pool.ring_positions is not None:  # its oldest column
        first = _in_ring(load_entry(pool.ring_positions, sequence).to(tl.int64), pool.STATE_LEN)
    source_ptr, target_ptr = pool.ptr + source * pool.slot_stride, pool.ptr + slot * pool.slot_stride
    return Update(row, start, length, served, continued, source_ptr, target_ptr, first, shift)


@triton.jit
def load_earlier(pool, update, channel, position):
    """The token at a negative position of a sequence, as float32."""
    step = update.first + pool.KEPT + position
    if pool.ring_positions is not None:
        step = _in_ring(step, pool.STATE_LEN)
    column_ptr = update.source_ptr + channel * pool.channel_stride + step * pool.step_stride
    return tl.load(column_ptr, mask=tl.where(update.continued, channel < pool.DIM, False), other=0).to(tl.float32)


@triton.jit
def shift_state(pool, update, x, first_channel, CHANNELS: tl.constexpr):
    """Update some channels of a state, which no other program may touch."""
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    for first_step in range(0, pool.WRITTEN, pool.STEPS):
        step = first_step + tl.arange(0, pool.STEPS).to(tl.int64)[:, None]
        if pool.ring_positions is None:
            position = step + update.shift - pool.KEPT
            written = (channel < pool.DIM) & (position < update.length)
        else:
            position = update.length - 1 - _in_ring(update.first + update.length - 1 - step, pool.STATE_LEN)
            written = (channel < pool.DIM) & (step < pool.STATE_LEN) & (position >= 0)
        x_ptr = token_ptr(x, update.row, update.start + position, channel)
        state = in_dtype(tl.load(x_ptr, mask=written & (position >= 0), other=0), pool.ptr.dtype.element_ty)
        offset = channel * pool.channel_stride + step * pool.step_stride
        is_old = written & tl.where(update.continued, position < 0, False)
        old = tl.load(update.source_ptr + (update.first + update.shift) * pool.step_stride + offset, mask=is_old)
        state = tl.where(is_old, old, state)
        tl.debug_barrier()  # threads overwrite columns that other threads of this program read
        tl.store(update.target_ptr + offset, state, mask=written)
