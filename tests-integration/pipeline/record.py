"""Each stage's time and error, and the table that shows them."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GLUE = "(glue)"
# Each stage's package, and its greatest allowed error as a share of the largest expected value.
STAGES = {
    "convolve": ("conv1d-varlen-states", 0.0),
    "look up new slots": ("sparse-pagetable", 0.0),
    "write latents": ("kv-copy", 0.0),
    "write index keys": ("nsa-index-cache", 0.0),
    "gather index keys": ("nsa-index-cache", 0.0),
    "quantise queries": ("nsa-index-cache", 0.0),
    "score": (GLUE, 1e-4),
    "pick top k": (GLUE, 1e-4),
    "look up chosen slots": ("sparse-pagetable", 0.0),
    "gather latents": ("kv-copy", 0.0),
    "attend": ("triton-attn-unfused", 1e-2),  # bfloat16 keeps 8 bits
}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.dtype == expected.dtype and actual.dtype.itemsize > 1 and torch.equal(actual, expected):
        return 0.0
    actual, expected = actual.double(), expected.double()
    difference = torch.where(actual == expected, 0, actual - expected).abs().nan_to_num(torch.inf, torch.inf)
    return (difference.max() / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)).item()


class Record:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = {}  # by stage, in the current step
        self.prefill_steps: list[dict[str, float]] = []
        self.decode_steps: list[dict[str, float]] = []
        self.errors: dict[str, float] = {}

    def start_step(self, prefills: bool) -> None:
        self.seconds = {}
        (self.prefill_steps if prefills else self.decode_steps).append(self.seconds)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[stage] = self._now() - start

    def compare(self, stage: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.errors[stage] = max(self.errors.get(stage, 0.0), relative_error(actual, expected))

    def mismatches(self) -> list[str]:
        return [stage for stage, (_, limit) in STAGES.items() if self.errors[stage] > limit]

    def table(self, backend: str) -> str:
        line = "{:<22}{:<22}{:<9}{:>9}{:>12}{:>11}".format
        lines = [line("stage", "package", "back end", "error", "prefill ms", "decode µs")]
        for stage, (package, _) in STAGES.items():
            error = f"{self.errors[stage]:.1e}" if self.errors[stage] else "0"
            prefill = sum(step[stage] for step in self.prefill_steps)
            decode = statistics.median(step[stage] for step in self.decode_steps)
            ran_on = "torch" if package == GLUE else backend
            lines.append(line(stage, package, ran_on, error, f"{prefill * 1e3:.1f}", f"{decode * 1e6:.0f}"))
        note = "Wall times. Prefill: all steps with prompt tokens, compiling included. Decode: the median other step."
        return "\n".join([*lines, "", note])
