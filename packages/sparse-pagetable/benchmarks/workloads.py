"""2,048 random, unsorted int32 positions for each query, through shuffled tables. Scores are Gaussian float32."""

from functools import partial
from types import SimpleNamespace

import torch

import sparse_pagetable
from benchkit import cuda_peers, peers
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload

K = 2048


def vllm_convert():
    return peers.load("sparse_utils.py").triton_convert_req_index_to_global_index


def lookup(requests, queries_each, context, page_size, **targets):
    queries, options = requests * queries_each, {"dtype": torch.int32, "device": "cuda"}
    cu_seqlens = torch.arange(requests + 1, **options) * queries_each
    rows = torch.arange(requests, **options).repeat_interleave(queries_each)
    totals = cu_seqlens if queries_each > 1 else None

    def make():
        table = torch.randperm(requests * context // page_size, **options).view(requests, -1)
        indices = torch.randint(context, (queries, K), **options)
        return SimpleNamespace(table=table, indices=indices, out=torch.empty_like(indices))

    def ours(a, backend):
        return sparse_pagetable.lookup(
            a.table, a.indices, page_size=page_size, cu_seqlens=totals, out=a.out, backend=backend
        )

    def vllm(a):
        return vllm_convert()(rows, a.table, a.indices, BLOCK_SIZE=page_size, out=a.out)

    def sglang(a):
        module = peers.load("transform_index.py")
        if totals is None:
            return module.transform_index_page_table_decode(a.table, a.indices, a.out)
        lengths = [queries_each] * requests
        return module.transform_index_page_table_prefill(a.table, a.indices, lengths, cu_seqlens_q=totals)

    shape = f"{requests} x {queries_each:,}" if queries_each > 1 else requests
    return Workload(
        f"`lookup` {shape} x {K:,} of {context:,}, page {page_size}",
        make,
        ours,
        {"vLLM": vllm, "SGLang": sglang} if page_size == 1 else {"vLLM": vllm},  # SGLang takes only pages of 1
        moved_bytes=queries * K * 8,
        copy_limit=None if page_size == 1 else 1.12,
        **targets,
    )


def with_padding(queries, limit):
    """A quarter of them, anywhere, are -1."""
    return torch.randint(-limit // 3, limit, (queries, K), dtype=torch.int32, device="cuda").clamp(min=-1)


def compact(queries):
    rows = torch.zeros(queries, dtype=torch.int32, device="cuda")

    def vllm(a):  # it compacts only as part of a lookup, so it gets a table whose one page changes nothing
        return vllm_convert()(rows, rows[:1, None], a.slots, BLOCK_SIZE=2**20, return_valid_counts=True)

    return Workload(
        f"`compact` {queries:,} x {K:,}",
        lambda: SimpleNamespace(slots=with_padding(queries, 2**20)),
        lambda a, backend: sparse_pagetable.compact(a.slots, backend=backend),
        {"vLLM": vllm},
        moved_bytes=queries * K * 8,
        copy_limit=1.25,
    )


def lookup_and_compact(requests, context):
    rows = torch.arange(requests, dtype=torch.int32, device="cuda")

    def make():
        table = torch.randperm(requests * context // 64, dtype=torch.int32, device="cuda").view(requests, -1)
        return SimpleNamespace(table=table, indices=with_padding(requests, context))

    def ours(a, backend):
        if backend == "torch":
            return sparse_pagetable.reference.compact(
                sparse_pagetable.reference.lookup(a.table, a.indices, page_size=64)
            )
        convert = sparse_pagetable.compat.triton_convert_req_index_to_global_index
        return convert(rows, a.table, a.indices, return_valid_counts=True)

    return Workload(
        f"vLLM's name with counts, {requests} x {K:,} of {context:,}",
        make,
        ours,
        {"vLLM": lambda a: vllm_convert()(rows, a.table, a.indices, return_valid_counts=True)},
        moved_bytes=requests * K * 8,
        operation="vLLM's name with counts",
    )


ROWS = {
    "": torch.randn,
    ", all equal": torch.ones,
    ", sorted": lambda *shape, device: torch.randn(shape, device=device).sort().values,
    ", neighbouring floats": lambda *shape, device: 1 + torch.randint(50, shape, device=device) * 2.0**-23,
}


def same_scores(a, results, expected):
    """The peers give the positions in any order, and break ties in their own ways."""
    return torch.equal(*(a.scores.gather(1, each[0].long()).sort().values for each in (results, expected)))


def topk(queries, context, speedup=None, kind="", k=K, width=None):
    """With a `width`, the scores are that wide, and `lengths` says how many of them count."""
    starts = torch.zeros(queries, dtype=torch.int32, device="cuda")
    lengths = starts + context
    contenders = {
        name: lambda a, kernel=kernel: kernel(a.scores, starts, lengths)
        for name, kernel in cuda_peers.topk_kernels(queries, k).items()
    }
    return Workload(
        f"`topk` {k:,} of {queries:,} x {context:,}{kind}" + (f" in rows of {width:,}" if width else ""),
        lambda: SimpleNamespace(scores=ROWS[kind](queries, width or context, device="cuda")),
        lambda a, backend: sparse_pagetable.topk(a.scores, k, lengths=lengths, backend=backend),
        contenders | {"torch": lambda a: a.scores[:, :context].topk(k, sorted=False).indices},
        moved_bytes=queries * (context + k) * 4,
        copy_limit=None,
        speedups={"torch": speedup} if speedup else {},
        agree=same_scores,
    )


def workloads():
    yield lookup(16, 1, 131072, 64)
    yield lookup(256, 1, 131072, 64, speedups={"vLLM": 1.5})
    yield lookup(64, 1, 32768, 1)
    yield lookup(16, 1024, 32768, 64)
    yield lookup(16, 1024, 32768, 1, speedups={"SGLang": 1.9})
    yield compact(64)
    yield compact(1024)
    yield compact(16384)
    yield lookup_and_compact(64, 32768)
    yield topk(1, 32768)
    yield topk(1, 131072, 2)
    yield topk(1, 2**20)
    yield topk(64, 8192)
    yield topk(64, 32768, 2.5)
    yield topk(64, 131072, 2.5)
    yield topk(64, 4096, width=131072)
    yield topk(256, 32768, 2.5)
    yield topk(4096, 32768, 2.5)
    yield topk(1, 32768, k=512)
    yield topk(64, 32768, k=512)
    yield topk(64, 32768, k=2051)
    for kind in list(ROWS)[1:]:
        yield topk(64, 32768, kind=kind)


def host_workloads():
    """A size is a number of queries, or for top k a context's growth."""
    indices, table = with_padding(SWEEP_SIZES, 4096), torch.zeros(SWEEP_SIZES, 128, dtype=torch.int32, device="cuda")
    out, (rows, counts) = torch.empty_like(indices), torch.arange(SWEEP_SIZES, device="cuda").int().repeat(2, 1)
    scores = torch.randn(2**18, device="cuda")

    def topk(function, queries, context, *others, **options):
        given = scores[: queries * context].view(queries, context)
        return partial(function, given, K, *others, **options, out=out[:queries])

    def convert(function, n):
        return partial(function, rows[:n], table[:n], indices[:n], out=out[:n])

    package = sparse_pagetable
    yield HostWorkload("`lookup`", lambda n: partial(package.lookup, table[:n], indices[:n], page_size=64, out=out[:n]))
    yield HostWorkload("`compact`", lambda n: partial(package.compact, indices[:n], out=(out[:n], counts[:n])))
    yield HostWorkload("`topk`", lambda n: topk(package.topk, 16, n), size=4096)
    yield HostWorkload("`topk_slots`", lambda n: topk(package.topk_slots, 16, n, table[:16], page_size=64), size=4096)
    yield HostWorkload("`topk`, rows of 131,072", lambda n: topk(package.topk, 1, 131008 + n), limit=TWO_LAUNCHES)
    yield HostWorkload(
        "`compat.triton_convert_req_index_to_global_index`",
        partial(convert, package.compat.triton_convert_req_index_to_global_index),
        {"vLLM": convert(vllm_convert(), 64)},
    )
