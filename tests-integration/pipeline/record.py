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
    "quantise queries": ("nsa-index-cache", 0.0),
    "score": ("nsa-index-cache", 1e-3),  # fp8 matrix units keep about 14 bits of a sum
    "pick top k slots": ("sparse-pagetable", 1e-3),
    "attend": ("triton-attn-unfused", 1e-2),  # bfloat16 keeps 8 bits
    "gather index keys": ("nsa-index-cache", 0.0),
    "score gathered keys": (GLUE, 1e-4),
    "pick top k positions": (GLUE, 1e-4),
    "look up chosen slots": ("sparse-pagetable", 0.0),
    "gather latents": ("kv-copy", 0.0),
    "attend to gathered": ("triton-attn-unfused", 1e-2),
    "fused against staged": ("", 2e-2),
}


def largest_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.dtype == expected.dtype and actual.dtype.itemsize > 1 and torch.equal(actual, expected):
        return 0.0
    actual, expected = actual.double(), expected.double()
    return torch.where(actual == expected, 0, actual - expected).abs().nan_to_num(torch.inf, torch.inf).max().item()


class Record:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = {}  # by stage, in the current step
        self.prefill_steps: list[dict[str, float]] = []
        self.decode_steps: list[dict[str, float]] = []
        self.largest: dict[str, tuple[float, float]] = {}  # by stage, a difference and an expected value
        self.same_choices: list[bool] = []  # for each query, whether both paths chose the same slots

    def start_step(self, prefills: bool) -> None:
        self.seconds = {}
        (self.prefill_steps if prefills else self.decode_steps).append(self.seconds)

    def _now(self) -> float:
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[stage] = self._now() - start

    def compare(self, stage: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        difference, value = self.largest.get(stage, (0.0, 1e-30))
        value = max(value, expected.float().nan_to_num(0, 0, 0).abs_().max().item())
        self.largest[stage] = max(difference, largest_difference(actual, expected)), value

    def errors(self) -> dict[str, float]:
        return {stage: self.largest[stage][0] / self.largest[stage][1] for stage in STAGES if stage in self.largest}

    def mismatches(self) -> list[str]:
        return [stage for stage, error in self.errors().items() if error > STAGES[stage][1]]

    def _decode_time(self, stage: str) -> str:
        seconds = [step[stage] for step in self.decode_steps if stage in step]
        return f"{statistics.median(seconds) * 1e6:.0f}" if seconds else ""

    def table(self, backend: str) -> str:
        line = "{:<22}{:<22}{:<9}{:>9}{:>12}{:>11}".format
        lines = [line("stage", "package", "back end", "error", "prefill ms", "decode µs")]
        for stage, error in self.errors().items():
            package, shown = STAGES[stage][0], f"{error:.1e}" if error else "0"
            prefill = f"{sum(step[stage] for step in self.prefill_steps) * 1e3:.1f}" if package else ""
            ran_on = {GLUE: "torch", "": ""}.get(package, backend)
            lines.append(line(stage, package, ran_on, shown, prefill, self._decode_time(stage)).rstrip())
        lines += [
            "",
            "Wall times. Prefill: all steps with prompt tokens, compiling included. Decode: the median other step.",
        ]
        if replay := self._decode_time("replay"):
            lines.append(f"The {len(self.decode_steps)} decode steps replayed one CUDA graph, in {replay} µs each.")
        if same := self.same_choices:
            lines.append(f"Both paths chose the same slots for {sum(same):,} of {len(same):,} queries.")
        return "\n".join(lines)
