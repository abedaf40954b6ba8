"""2,048 random, unsorted int32 positions for each query, through shuffled tables."""

from types import SimpleNamespace

import torch

import sparse_pagetable
from benchkit import peers
from benchkit.workload import Workload

K = 2048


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
        convert = peers.load("sparse_utils.py").triton_convert_req_index_to_global_index
        return convert(rows, a.table, a.indices, BLOCK_SIZE=page_size, out=a.out)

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
        random_reads=page_size == 1,
        **targets,
    )


def workloads():
    yield lookup(16, 1, 131072, 64, host_time=True)
    yield lookup(256, 1, 131072, 64, speedups={"vLLM": 1.5})
    yield lookup(64, 1, 32768, 1)
    yield lookup(16, 1024, 32768, 64)
    yield lookup(16, 1024, 32768, 1, speedups={"SGLang": 1.9})
