"""What a package's `benchmarks/workloads.py` yields from its `workloads()` and `host_workloads()`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch

Contender = Callable[[SimpleNamespace], object]

SWEEP_SIZES = 5000
ONE_LAUNCH, TWO_LAUNCHES = 2.0, 3.5


def uneven_lengths(requests, longest):
    """From 1,024 up, log-uniform as in a real batch, and the same in every run."""
    shares = torch.rand(requests, generator=torch.Generator().manual_seed(0))
    return (1024 * (longest / 1024) ** shares).to("cuda", torch.int32)


def within(share):
    """An `agree` for a first result whose error, by norm, is at most this share of the expected one."""
    return lambda inputs, results, expected: (
        (results[0].float() - expected[0].float()).norm() <= share * expected[0].float().norm()
    )


@dataclass
class Workload:
    name: str
    make: Callable[[], SimpleNamespace]  # one random set of inputs on the GPU
    ours: Callable[[SimpleNamespace, str], object]  # takes the back end; returns its results, or the caches it wrote
    peers: dict[str, Contender]
    moved_bytes: int  # read plus written
    data_movement: bool = True  # whether it is compared with a copy
    keeps_up: bool | None = None  # whether it must keep up with every peer; by default, if it moves data
    copy_limit: float | None = 1.12  # its target from 16 MB up; None if something else bounds it
    decode_write: bool = False  # its target is 1.1 x the copy, however small
    inputs_in_l2: bool = False  # reuse one set, as when the kernel before has just produced it
    speedups: dict[str, float] = field(default_factory=dict)  # targets against single peers
    yardsticks: dict[str, Contender] = field(
        default_factory=dict
    )  # other calls of ours that it may not take longer than
    memory_limit: float | None = None  # its target for peak memory, as a multiple of its results
    calls_per_graph: int = 8  # at least; each keeps its results. With 0 it is timed as eager calls
    tolerance: float = 0.0
    decode_fp8: Callable[..., object] | None = None  # results to floats, for peers that round fp8 in their own way
    agree: Callable[..., bool] | None = None  # takes the inputs, the results and the reference's, for a looser check
    operation: str | None = None  # what a summary lists it under; by default, the function that its name quotes
    native: Contender | None = None  # for a drop-in, the call that it stands on, within 1.1 x of whose time it must be


@dataclass
class HostWorkload:
    """A call small enough for Python to be its cost."""

    name: str
    # Takes a size from 1 to `SWEEP_SIZES`, and returns a call with its inputs bound, so that nothing else is timed.
    ours: Callable[[int], partial]
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)  # each at `size`
    size: int = 64  # of the call that is repeated
    limit: float | None = ONE_LAUNCH  # for that call, as a multiple of `torch.add(out=)`
