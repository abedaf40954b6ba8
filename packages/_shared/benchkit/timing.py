"""Device timing, and its yardstick: a copy."""

import random
import statistics
import time
from functools import partial
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

ROUNDS = 15
SETTLE_SECONDS = 0.3
MAX_SETS = 8192


def sets_needed(moved_bytes):
    """Enough input sets that none is still in L2 when its turn comes again."""
    return min(max(4 * torch.cuda.get_device_properties().L2_cache_size // moved_bytes + 1, 2), MAX_SETS)


def capture(calls, at_least):
    """A CUDA graph that makes each call in turn, and the results, which give each call memory of its own."""
    calls[0]()  # compiles
    if not at_least:
        return SimpleNamespace(replay=calls[0]), [None]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls * max(at_least // len(calls), 1)]
    return graph, results


def device_times(captured):
    """Median microseconds per call for each named capture. They take turns, so that all meet the same conditions."""
    # Memory that was just freed is cleared in the background, which would slow whichever graph came first.
    settled = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < settled:
        for graph, _ in captured.values():
            graph.replay()
        torch.cuda.synchronize()

    times = {name: [] for name in captured}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        # At its power limit, a card's clock follows what ran just before.
        for name, (graph, results) in random.sample(list(captured.items()), len(captured)):
            graph.replay()  # keeps the GPU busy while the timed replay is issued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / len(results))
    return {name: statistics.median(rounds) for name, rounds in times.items()}


@triton.jit
def _copy_kernel(source_ptr, target_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + index, tl.load(source_ptr + index, mask=index < count), mask=index < count)


def copy_calls(moved_bytes, inputs_in_l2):
    """Calls of a torch and of a Triton elementwise kernel that read and write this many bytes in all."""
    count = moved_bytes // 128 * 16
    pairs = [torch.rand(2, count, device="cuda").unbind() for _ in range(sets_needed(moved_bytes))]
    pairs = pairs[:1] * len(pairs) if inputs_in_l2 else pairs
    with_triton = partial(_copy_kernel[(triton.cdiv(count, 1024),)], count=count, BLOCK=1024)
    return {
        "torch copy": [partial(torch.neg, source, out=target) for source, target in pairs],
        "triton copy": [partial(with_triton, source, target) for source, target in pairs],
    }
