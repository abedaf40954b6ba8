"""bf16 rows, to and from random slots of a cache of 262,144."""

from types import SimpleNamespace

import torch

import kv_copy
from benchkit import peers
from benchkit.workload import Workload

SLOTS, PAGE_SIZE = 262144, 16


def random_rows(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def write(tokens, heads, dim, with_values=True, inputs_in_l2=False):
    k_cache, v_cache = (random_rows(SLOTS // PAGE_SIZE, PAGE_SIZE, heads, dim) for _ in range(2))
    one = torch.ones((), device="cuda")

    def make():
        k, v = random_rows(2, tokens, heads, dim)
        slots = torch.randperm(SLOTS, device="cuda")[:tokens].clone()
        return SimpleNamespace(k_cache=k_cache, v_cache=v_cache, slots=slots, k=k, v=v)

    def ours(a, backend):
        if with_values:
            kv_copy.scatter_kv(a.k_cache, a.v_cache, a.slots, a.k, a.v, paged=True, backend=backend)
        else:
            kv_copy.scatter(a.k_cache, a.slots, a.k, paged=True, backend=backend)
        return a.k_cache, a.v_cache

    def vllm(a):
        store = peers.load("triton_reshape_and_cache_flash.py").triton_reshape_and_cache_flash
        store(a.k, a.v, a.k_cache, a.v_cache, a.slots, "auto", one, one)
        return a.k_cache, a.v_cache

    def plain(a):
        a.k_cache.flatten(0, 1)[a.slots] = a.k
        if with_values:
            a.v_cache.flatten(0, 1)[a.slots] = a.v
        return a.k_cache, a.v_cache

    return Workload(
        f"`{'scatter_kv' if with_values else 'scatter'}` {tokens:,} x {heads} x {dim}" + ", in L2" * inputs_in_l2,
        make,
        ours,
        {"vLLM": vllm, "torch": plain} if with_values else {"torch": plain},
        moved_bytes=(1 + with_values) * tokens * heads * dim * 4,
        decode_write=tokens == 64,
        inputs_in_l2=inputs_in_l2,
        host_time=inputs_in_l2,
    )


def read(queries, k, dim):
    cache = random_rows(4 * SLOTS, dim)  # large enough that few rows are read twice

    def make():
        return SimpleNamespace(cache=cache, slots=torch.randperm(len(cache), device="cuda")[: queries * k].view(-1, k))

    return Workload(
        f"`gather` {queries} x {k:,} rows of {dim}",
        make,
        lambda a, backend: kv_copy.gather(a.cache, a.slots, backend=backend),
        {"torch": lambda a: a.cache[a.slots]},
        moved_bytes=queries * k * dim * 4,
    )


def workloads():
    yield write(64, 8, 128)
    yield write(64, 8, 128, inputs_in_l2=True)
    yield write(1024, 8, 128)
    yield write(16384, 8, 128)
    yield write(16384, 1, 576)
    yield write(16384, 1, 128)
    yield write(64, 1, 576, with_values=False)
    yield write(64, 1, 576, with_values=False, inputs_in_l2=True)
    yield write(16384, 1, 576, with_values=False)
    yield read(1, 2048, 576)
    yield read(32, 2048, 576)
    yield read(32, 2048, 128)
