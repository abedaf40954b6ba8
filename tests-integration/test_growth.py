"""At ten times a benchmark's size, time and memory grow no faster than the work."""

import runpy
from functools import cache, partial
from types import SimpleNamespace

import pytest

from benchkit.report import ROOT
from testkit.buffers import with_peak_memory

pytestmark = [pytest.mark.gpu, pytest.mark.large, pytest.mark.allocator, pytest.mark.timed]
TIME_SLACK, MEMORY_SLACK = (
    1.25,
    1.05,
)  # for clocks that drop under a long load, and for scratch that comes in whole tiles

KV, INDEX, TABLE, CONV = (
    f"packages/{package}/benchmarks/workloads.py"
    for package in ("kv-copy", "nsa-index-cache", "sparse-pagetable", "conv1d-varlen-states")
)
DENSE, PAGED, SPARSE = (f"packages/triton-attn-unfused/benchmarks/{name}.py" for name in ("dense", "paged", "sparse"))

# A file of benchmarks, its workload at n times the size, and the powers of n by which work and results grow.
CASES = {
    "scatter_kv": (KV, lambda b, n: b.write(16384 * n, 8, 128), 1, 1),
    "gather": (KV, lambda b, n: b.read(32 * n, 2048, 576), 1, 1),
    "scatter_mla_fp8": (KV, lambda b, n: b.write_mla(16384 * n, fp8=True), 1, 1),
    "gather_mla_fp8": (KV, lambda b, n: b.read_mla_fp8(32 * n, 2048), 1, 1),
    "move": (KV, lambda b, n: b.move(64, 256 * n, (8, 128), disjoint=False), 1, 1),
    "quantize": (INDEX, lambda b, n: b.quantize(4096 * n, 64), 1, 1),
    "quantize_store": (INDEX, lambda b, n: b.quantize_and_write(16384 * n), 1, 1),
    "index gather": (INDEX, lambda b, n: b.read(b.random_bytes(b.PAGES, 8448), 1, 131072 * n), 1, 1),
    "index scores": (INDEX, lambda b, n: b.scores(64, 1, 32768 * n), 1, 1),
    "packed_scores": (INDEX, lambda b, n: b.packed_scores(1, 512, 32768 * n), 1, 1),
    "lookup": (TABLE, lambda b, n: b.lookup(16 * n, 1024, 32768, 64), 1, 1),
    "compact": (TABLE, lambda b, n: b.compact(16384 * n), 1, 1),
    "topk of longer rows": (TABLE, lambda b, n: b.topk(64, 131072 * n), 1, 1),
    "topk of more rows": (TABLE, lambda b, n: b.topk(4096 * n, 32768), 1, 1),
    "last_states": (CONV, lambda b, n: b.last_states(256 * n, 8192, 3), 1, 1),
    "update_states": (CONV, lambda b, n: b.update_states(256 * n, 8192, 3), 1, 1),
    "causal_conv1d": (CONV, lambda b, n: b.convolve("", [1024 * n] * 16, 8192), 1, 1),
    "varlen_conv1d and backward": (CONV, lambda b, n: b.train("", [512 * n] * 16, 4096, backward=True), 1, 1),
    "attention": (DENSE, lambda b, n: b.attention((2, 32, 2048 * n, 128)), 2, 1),
    "attention and backward": (DENSE, lambda b, n: b.forward_and_backward((2, 32, 2048 * n, 128)), 2, 1),
    "row_stats": (DENSE, lambda b, n: b.row_stats((2, 32, 2048 * n, 128)), 2, 1),
    "key_mass": (DENSE, lambda b, n: b.key_mass((2, 32, 2048 * n, 128)), 2, 1),
    "attention_with_probs": (DENSE, lambda b, n: b.with_probs((1, 8, 2048 * n, 128)), 2, 2),
    "three stages": (DENSE, lambda b, n: b.chained((1, 8, 2048 * n, 128)), 2, 2),
    "paged decode": (PAGED, lambda b, n: b.paged("", [(1, 4096 * n)] * 64), 1, 1),
    "paged prefill": (PAGED, lambda b, n: b.paged("", [(2048 * n, 2048 * n)] * 2), 2, 1),
    "sparse_attention": (SPARSE, lambda b, n: b.sparse(512 * n, 16), 1, 1),
    "sparse_attention and backward": (SPARSE, lambda b, n: b.forward_and_backward(512 * n, 64), 1, 1),
    "decode step": ("tests-integration/benchmarks/workloads.py", lambda b, n: b.step(16 * n, 32768), 1, 1),
}


@cache
def benchmarks(path):
    return SimpleNamespace(**runpy.run_path(str(ROOT / path)))


def time_and_memory(workload):
    from benchkit import timing

    calls = [partial(workload.ours, workload.make(), "triton") for _ in range(timing.sets_needed(workload.moved_bytes))]
    peak = with_peak_memory(calls[0])[1]
    return timing.device_times({"ours": timing.capture(calls, 2)})["ours"], peak


@pytest.mark.parametrize("name", CASES)
def test_ten_times_the_size(name):
    path, workload, work_power, memory_power = CASES[name]
    (time, memory), (long_time, more_memory) = (time_and_memory(workload(benchmarks(path), n)) for n in (1, 10))
    print(f"{name}: {long_time / time:.1f} x the time, {memory:,} then {more_memory:,} bytes")
    assert long_time <= TIME_SLACK * 10**work_power * time
    assert more_memory <= MEMORY_SLACK * 10**memory_power * memory
