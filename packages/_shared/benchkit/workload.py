"""What a package's `benchmarks/workloads.py` yields from its `workloads()`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

Contender = Callable[[SimpleNamespace], object]


@dataclass
class Workload:
    name: str
    make: Callable[[], SimpleNamespace]  # one random set of inputs on the GPU
    ours: Callable[[SimpleNamespace, str], object]  # takes the back end; returns its results, or the caches it wrote
    peers: dict[str, Contender]
    moved_bytes: int  # read plus written
    data_movement: bool = True  # whether it is compared with a copy, and must keep up with every peer
    random_reads: bool = False  # bound by them, so a copy sets no target
    decode_write: bool = False  # its target is set by an empty kernel
    inputs_in_l2: bool = False  # reuse one set, as when the kernel before has just produced it
    host_time: bool = False  # small enough for Python to be the cost
    speedups: dict[str, float] = field(default_factory=dict)  # targets against single peers
    tolerance: float = 0.0
