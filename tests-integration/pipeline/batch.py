"""Which tokens each step handles."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch


class Batch(NamedTuple):
    """For each request, a run of its positions. Their tokens are packed one request after another."""

    positions: list[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.positions))

    def spans(self) -> Iterator[tuple[int, range, slice]]:
        """Each request that has tokens here, with their positions and their packed rows."""
        row = 0
        for request, positions in enumerate(self.positions):
            if positions:
                yield request, positions, slice(row, row + len(positions))
            row += len(positions)

    def cu_seqlens(self, device: torch.device) -> torch.Tensor:
        return torch.tensor([0, *accumulate(map(len, self.positions))], dtype=torch.int32, device=device)

    def packed_positions(self, device: torch.device) -> torch.Tensor:
        return torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in self.positions]).to(device)

    def contexts(self) -> "Batch":
        """Everything that these tokens can see, themselves included."""
        return Batch([range(run.stop if run else 0) for run in self.positions])


def schedule(prompts: list[int], steps: int, chunk: int) -> Iterator[tuple[Batch, int]]:
    """Each step's batch, and how many of its tokens are prompt.

    A step takes up to `chunk` prompt tokens, first come first served, and a token from every request that is decoding.
    Requests join two at a time, once the two before have decoded half of their tokens.
    """
    done = [0] * len(prompts)
    while any(count < prompt + steps for count, prompt in zip(done, prompts, strict=True)):
        runs, room = [], chunk
        for request, (count, prompt) in enumerate(zip(done, prompts, strict=True)):
            ahead = request // 2 * 2 - 1
            if ahead > 0 and done[ahead] < prompts[ahead] + steps / 2:
                runs.append(range(0))
            elif count < prompt:
                runs.append(range(count, min(count + room, prompt)))
                room -= len(runs[-1])
            else:
                runs.append(range(count, min(count + 1, prompt + steps)))
        yield Batch(runs), chunk - room
        done = [run.stop for run in runs]
