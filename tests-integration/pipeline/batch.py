"""Which tokens a step handles, and the pages that hold them."""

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
        return Batch([range(run.stop) for run in self.positions])

    def chunks(self, size: int) -> Iterator["Batch"]:
        starts = [0, *accumulate(map(len, self.positions))]
        for first in range(0, self.size, size):
            runs = zip(self.positions, starts, strict=False)
            yield Batch([run[max(first - start, 0) : max(first + size - start, 0)] for run, start in runs])


def shuffled_page_table(lengths: list[int], page_size: int, device: torch.device) -> tuple[torch.Tensor, int]:
    """A table that gives each request its own pages in random order, padded with -1, and the number of pages."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=-1).to(device), sum(counts)
