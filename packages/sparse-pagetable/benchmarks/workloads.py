"""2,048 random, unsorted int32 positions for each query, through shuffled tables. Scores are Gaussian float32."""

from functools import partial
from types import SimpleNamespace

import torch

import sparse_pagetable
from benchkit import cuda_peers, peers
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload
from sparse_pagetable import compat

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
        convert = compat.triton_convert_req_index_to_global_index
        return convert(rows, a.table, a.indices, return_valid_counts=True)

    return Workload(
        f"vLLM's index conversion with counts, {requests} x {K:,} of {context:,}",
        make,
        ours,
        {"vLLM": lambda a: vllm_convert()(rows, a.table, a.indices, return_valid_counts=True)},
        moved_bytes=requests * K * 8,
        operation="vLLM's index conversion with counts",
    )


def workspace(requests, queries_each, context):
    queries, options = requests * queries_each, {"dtype": torch.int32, "device": "cuda"}
    rows = torch.arange(requests, **options).repeat_interleave(queries_each)
    table, starts = torch.zeros(requests, context // 64, **options), torch.arange(requests, **options) * context
    given = {"HAS_PREFILL_WORKSPACE": True, "prefill_workspace_request_ids": rows, "prefill_workspace_starts": starts}

    def convert(function, a):
        return function(rows, table, a.indices, **given, return_valid_counts=True)

    def ours(a, backend):
        if backend == "torch":
            return sparse_pagetable.reference.compact(torch.where(a.indices < 0, -1, a.indices + starts[rows, None]))
        return convert(compat.triton_convert_req_index_to_global_index, a)

    return Workload(
        f"vLLM's index conversion with counts and a workspace, {requests} x {queries_each:,} x {K:,}",
        lambda: SimpleNamespace(indices=with_padding(queries, context)),
        ours,
        {"vLLM": lambda a: convert(vllm_convert(), a)},
        moved_bytes=queries * K * 8,
        copy_limit=1.25,
        operation="vLLM's index conversion with counts",
    )


def expand_groups(queries, k=512, size=4):
    """Every chosen group is complete, as it is in all but the first tokens of a context."""
    lengths = torch.randint(32768, 65536, (queries, 1), dtype=torch.int32, device="cuda")
    member = torch.arange(size, dtype=torch.int32, device="cuda")

    def in_torch(a):
        tail = lengths // size * size + member[:-1]
        return torch.cat([(a.groups[..., None] * size + member).flatten(1), tail.where(tail < lengths, -1)], dim=1)

    return Workload(
        f"`expand_groups` {queries:,} x {k} groups of {size}",
        lambda: SimpleNamespace(groups=torch.randint(32768 // size, (queries, k), dtype=torch.int32, device="cuda")),
        lambda a, backend: sparse_pagetable.expand_groups(a.groups, lengths[:, 0], size, backend=backend),
        {"torch": in_torch},
        moved_bytes=queries * k * (size + 1) * 4,
        copy_limit=1.25,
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


def without_ties(queries, width):
    """Gaussian scores that all differ, so that every contender chooses the same set."""
    return torch.special.ndtri((torch.rand(queries, width, device="cuda").argsort(1) + 0.5) / width)


def same_sets(a, results, expected):
    return torch.equal(results[0].sort().values, expected[0].sort().values)


def packed_spans(requests, queries_each, context):
    """Each query's start and length in a prefill whose requests' keys lie side by side."""
    query = torch.arange(requests * queries_each, dtype=torch.int32, device="cuda")
    return query // queries_each * context, context - queries_each + 1 + query % queries_each


def topk_from_starts(requests, queries_each, context):
    (starts, lengths), queries = packed_spans(requests, queries_each, context), requests * queries_each
    ends, per_row = starts + lengths, cuda_peers.topk_kernels(queries, K)["vLLM per-row"]
    return Workload(
        f"`topk` {K:,} of {requests} x {queries_each:,} x {context:,}, with starts",
        lambda: SimpleNamespace(scores=without_ties(queries, requests * context)),
        lambda a, backend: sparse_pagetable.topk(a.scores, K, starts=starts, lengths=lengths, backend=backend),
        {"vLLM per-row": lambda a: per_row(a.scores, starts, ends)},
        moved_bytes=queries * (context + K) * 4,
        copy_limit=None,
        agree=same_sets,
    )


def topk_name(name, call, starts, lengths, **table):
    """A drop-in beside `topk`, or with a table `topk_slots`. Its `call` returns a result, or writes `a.out`."""
    queries, ends = len(lengths), starts + lengths
    per_row = cuda_peers.topk_kernels(queries, K)["vLLM per-row"]
    native = partial(sparse_pagetable.topk_slots, **table) if table else sparse_pagetable.topk
    native = partial(native, k=K, starts=starts if starts.any() else None, lengths=lengths)

    def make():
        out, positions = torch.empty(2, queries, K, dtype=torch.int32, device="cuda")
        return SimpleNamespace(scores=without_ties(queries, int(ends.max())), out=out, positions=positions)

    def ours(a, backend):
        returned = native(a.scores, backend=backend) if backend == "torch" else call(a)
        return a.out if returned is None else returned

    def peer(a):
        positions = per_row(a.scores, starts, ends)
        return sparse_pagetable.lookup(indices=positions, **table) if table else positions

    return Workload(
        f"{name}, {K:,} of {queries:,} x {int(lengths.max()):,}",
        make,
        ours,
        {"vLLM per-row, then `lookup`" if table else "vLLM per-row": peer},
        moved_bytes=(int(lengths.sum()) + queries * K) * 4,
        data_movement=False,
        agree=same_sets,
        operation="the drop-ins for top k",
        native=lambda a: native(a.scores, out=a.out),
    )


def decode_names(queries=64, context=32768):
    zeros = torch.zeros(queries, dtype=torch.int32, device="cuda")
    lengths, longer, plan = zeros + context, zeros + 4 * context, compat.sglang.plan_topk_v2(zeros)
    table = torch.randperm(queries * context // 64, dtype=torch.int32, device="cuda").view(queries, -1)

    def drafts(a):
        compat.vllm.top_k_per_row_decode(a.scores, 2, lengths[: queries // 2], a.out, queries, *a.scores.stride(), K)

    def persistent(a):
        compat.vllm.persistent_topk(a.scores, longer, a.out, None, K, 4 * context)

    def paged(a):
        compat.sglang.topk_transform_paged_v2(a.scores, lengths, table, a.out, 64, plan, a.positions)

    yield topk_name("`top_k_per_row_decode` with drafts", drafts, zeros, packed_spans(queries // 2, 2, context)[1])
    yield topk_name("`persistent_topk`", persistent, zeros, longer)
    yield topk_name(
        "`topk_transform_paged_v2` with both outputs", paged, zeros, lengths, page_table=table, page_size=64
    )


def prefill_names(requests=2, queries_each=1024, context=16001):
    (starts, lengths), options = packed_spans(requests, queries_each, context), {"dtype": torch.int32, "device": "cuda"}
    ends, offsets = starts + lengths, torch.zeros_like(starts)  # which leave the result equal to the native one
    table = torch.randperm(requests * context, **options).view(requests, -1)
    cu_seqlens = torch.arange(requests + 1, **options) * queries_each

    def per_row(a):
        compat.vllm.top_k_per_row_prefill(a.scores, starts, ends, a.out, len(starts), *a.scores.stride(), K)

    def ragged(a):
        compat.sglang.topk_transform_ragged_v2(
            a.scores, lengths, out_offsets=offsets, out_indices=a.out, row_starts=starts
        )

    def fused(a):
        return compat.sglang.fast_topk_transform_fused(a.scores, lengths, table, cu_seqlens, K, starts)

    yield topk_name("`top_k_per_row_prefill`", per_row, starts, lengths)
    yield topk_name("`topk_transform_ragged_v2`", ragged, starts, lengths)
    yield topk_name("`fast_topk_transform_fused`", fused, starts, lengths, page_table=table, cu_seqlens=cu_seqlens)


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
    yield workspace(16, 1024, 32768)
    yield expand_groups(64)
    yield expand_groups(16384)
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
    yield topk_from_starts(2, 32, 16001)
    yield topk_from_starts(4, 1024, 8001)
    yield topk_from_starts(4, 256, 40001)
    yield from decode_names()
    yield from prefill_names()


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

    def per_row_decode(n):
        logits = scores[: 16 * n].view(16, n)
        return partial(compat.vllm.top_k_per_row_decode, logits, 1, counts[:16], out[:16], 16, n, 1, K)

    def paged(n):
        given = scores[: 16 * n].view(16, n), counts[:16], table[:16], out[:16]
        return partial(compat.sglang.topk_transform_paged_v2, *given, 64, compat.sglang.plan_topk_v2(counts[:16]))

    package = sparse_pagetable
    yield HostWorkload("`lookup`", lambda n: partial(package.lookup, table[:n], indices[:n], page_size=64, out=out[:n]))
    yield HostWorkload("`compact`", lambda n: partial(package.compact, indices[:n], out=(out[:n], counts[:n])))
    yield HostWorkload(
        "`expand_groups`", lambda n: partial(package.expand_groups, table[:n], counts[:n], 4, out=out[:n, :515])
    )
    yield HostWorkload("`topk`", lambda n: topk(package.topk, 16, n), size=4096)
    yield HostWorkload("`topk_slots`", lambda n: topk(package.topk_slots, 16, n, table[:16], page_size=64), size=4096)
    yield HostWorkload("`topk`, rows of 131,072", lambda n: topk(package.topk, 1, 131008 + n), limit=TWO_LAUNCHES)
    yield HostWorkload(
        "`compat.triton_convert_req_index_to_global_index`",
        partial(convert, compat.triton_convert_req_index_to_global_index),
        {"vLLM": convert(vllm_convert(), 64)},
    )
    yield HostWorkload("`compat.vllm.top_k_per_row_decode`", per_row_decode, size=4096)
    yield HostWorkload("`compat.sglang.topk_transform_paged_v2`", paged, size=4096)
