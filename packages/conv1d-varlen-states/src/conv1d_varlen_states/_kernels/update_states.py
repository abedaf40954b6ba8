"""`pool[slots[s]]` becomes the last columns of its old contents followed by sequence s."""

import torch
import triton
import triton.language as tl

from .._pool import update_states_op
from .._runtime.device_functions import WORD_OF_SIZE, wait_for_earlier_kernels
from .._runtime.plan import Launch
from .._runtime.sizes import ceil_div
from .pool import find_update, pool_group, shift_state
from .tiles import update_tile
from .tokens import sequence_and_first_channel, sequences_group, tokens_group
from .words import load_words, shift_words


@triton.jit
def update_states_kernel(sequences, pool, x, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    sequence, first_channel = sequence_and_first_channel(tl.program_id(0), pool.DIM, CHANNELS)
    update = find_update(pool, sequences, sequence)
    if update.served:
        if pool.IN_WORDS:
            keeps_some = update.continued & (update.length < pool.STATE_LEN)
            old = load_words(pool, update, keeps_some, first_channel, CHANNELS)
            shift_words(pool, update, old, x, first_channel, CHANNELS)
        else:
            shift_state(pool, update, x, first_channel, CHANNELS)


@update_states_op.plan
def plan_update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    source_slots: torch.Tensor | None,
    skip_slot: int | None,
) -> Launch:
    tokens = tokens_group(x, packed=True, view=WORD_OF_SIZE[x.element_size()] if x.dtype == pool.dtype else None)
    states = pool_group(pool, tokens, has_initial_state, source_slots=source_slots)
    sequences = sequences_group(x, cu_seqlens, pool=pool, slots=slots, skip_slot=skip_slot)
    channels, warps = update_tile(pool, states.IN_WORDS)
    return Launch(
        update_states_kernel,
        sequences.total * ceil_div(x.shape[1], channels),
        sequences=sequences,
        pool=states,
        x=tokens,
        CHANNELS=channels,
        num_warps=warps,
    )
