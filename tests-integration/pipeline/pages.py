"""Which pages each request holds."""

import torch

from .batch import Batch


class Pages:
    """Pages are handed out in random order as requests grow, and those of a finished request go out again first.

    The table is changed in place, so that a CUDA graph which reads it sees each change.
    """

    def __init__(self, lengths: list[int], page_size: int, device: torch.device) -> None:
        needed = [-(-length // page_size) for length in lengths]
        self.page_size, self.count = page_size, sum(needed)
        self.table = torch.full((len(lengths), max(needed)), -1, dtype=torch.int32, device=device)
        self._free: list[int] = torch.randperm(self.count).tolist()
        self._held: list[list[int]] = [[] for _ in lengths]

    def make_room(self, batch: Batch) -> None:
        for request, run, _ in batch.spans():
            held = self._held[request]
            if missing := -(-run.stop // self.page_size) - len(held):
                held += [self._free.pop() for _ in range(missing)]
                self.table[request, : len(held)] = torch.tensor(held)

    def release(self, request: int) -> None:
        self._free += self._held[request]
        self._held[request], self.table[request] = [], -1

    def slots(self, request: int) -> torch.Tensor:
        """The slot of each position that the request has room for."""
        pages = torch.tensor(self._held[request])
        return (pages[:, None] * self.page_size + torch.arange(self.page_size)).flatten().to(self.table.device)
