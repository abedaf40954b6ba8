"""Device and host timing, and the two yardsticks: a copy and an empty kernel."""

import statistics
import time
from functools import cache, partial

import torch
import triton
import triton.language as tl

REPLAYS = 15
MAX_SETS = 512


def sets_needed(moved_bytes):
    """Enough input sets that none is still in L2 when its turn comes again."""
    return min(max(4 * torch.cuda.get_device_properties().L2_cache_size // moved_bytes + 1, 2), MAX_SETS)


def device_time(calls):
    """Median microseconds per call, from replays of a CUDA graph that makes each call in turn."""
    calls[0]()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept alive, so that each call writes to memory of its own.
        results = [call() for call in calls * max(8 // len(calls), 1)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(results)


def host_time(call):
    """Median microseconds of wall time to issue an eager call."""
    rounds = []
    for _ in range(REPLAYS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        rounds.append((time.perf_counter() - start) / 200)
    return 1e6 * statistics.median(rounds)


@triton.jit
def _copy_kernel(source_ptr, target_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + index, tl.load(source_ptr + index, mask=index < count), mask=index < count)


@triton.jit
def _empty_kernel():
    pass


@cache
def copy_time(moved_bytes):
    """The faster of a torch and a Triton elementwise kernel that read and write this many bytes in all."""
    count = moved_bytes // 128 * 16
    pairs = [torch.rand(2, count, device="cuda").unbind() for _ in range(sets_needed(moved_bytes))]
    with_triton = partial(_copy_kernel[(triton.cdiv(count, 1024),)], count=count, BLOCK=1024)
    return min(
        device_time([partial(torch.neg, source, out=target) for source, target in pairs]),
        device_time([partial(with_triton, source, target) for source, target in pairs]),
    )


@cache
def empty_kernel_time():
    return device_time([_empty_kernel[(1,)]] * MAX_SETS)


def add_host_time():
    x = torch.zeros(64, device="cuda")
    return host_time(lambda: torch.add(x, x, out=x))
