"""Dropout's mask. Each row of probabilities draws one seed from torch's generator, and hashes it with each key's index.

So the mask is never stored, and every kernel and the reference find the same one, in whatever order they go.
"""

from typing import Annotated

import torch

from ._runtime.parameters import Free

# The hash adds `KEY_STEP` to the seed for each key, and mixes the sum in two rounds of shift, XOR and multiply.
KEY_STEP, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97
RANDOM_BITS = 24  # the highest of its 32

Seeds = Annotated[torch.Tensor | None, Free(0, 2)]  # int64 [batch, heads, q_len], of which the low 32 bits count


def seeds_part(seeds: torch.Tensor | None, queries: slice, keys: slice) -> torch.Tensor | None:
    """The seeds that give a chunk its part of the mask."""
    return None if seeds is None else seeds[:, :, queries] + keys.start * KEY_STEP % 2**32


def survivor_scale(rate: float, device: torch.device) -> torch.Tensor:
    kept = 1 - torch.full((), rate, dtype=torch.float32, device=device)
    return torch.where(kept > 0, 1 / kept, 0)


def dropped(probs: torch.Tensor, rate: float | None, seeds: torch.Tensor | None) -> torch.Tensor:
    """Float32 probabilities after dropout."""
    if rate is None or seeds is None:
        return probs
    bits = (seeds[..., None] + torch.arange(probs.shape[3], device=probs.device) * KEY_STEP) % 2**32
    bits = (bits ^ bits >> 16) * FIRST_MULTIPLIER % 2**32
    bits = (bits ^ bits >> 15) * SECOND_MULTIPLIER % 2**32
    threshold = probs.new_full((), rate).mul(2**RANDOM_BITS).long()
    return torch.where(bits >> 32 - RANDOM_BITS >= threshold, probs * survivor_scale(rate, probs.device), 0)
