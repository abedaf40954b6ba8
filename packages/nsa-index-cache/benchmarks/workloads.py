"""Keys of 128 in pages of 64, to random slots and from shuffled pages of a cache of 2 million tokens."""

from functools import partial
from types import SimpleNamespace

import torch

import nsa_index_cache
from benchkit import cuda_peers, peers, plain
from benchkit.workload import SWEEP_SIZES, HostWorkload, Workload, uneven_lengths, within

PAGES, TOKEN_BYTES = 32768, 132
POOL = SimpleNamespace(index_page_size=64, index_key_bytes_per_token=128)


def random_bytes(*shape):
    return torch.randint(127, shape, dtype=torch.uint8, device="cuda")


def write(cache, tokens, inputs_in_l2=False):
    def make():
        return SimpleNamespace(
            cache=cache,
            slots=torch.randperm(PAGES * 64, device="cuda")[:tokens].clone(),
            keys=random_bytes(tokens, 128).view(torch.float8_e4m3fn),
            scales=torch.rand(tokens, device="cuda"),
        )

    def ours(a, backend):
        nsa_index_cache.store(a.cache, a.slots, a.keys, a.scales, backend=backend)
        return a.cache

    def sglang(a):
        peers.load("dsa_index_k_cache.py").SetKAndS.triton(POOL, a.cache, a.slots, a.keys, a.scales)
        return a.cache

    return Workload(
        f"`store` {tokens:,} tokens" + ", in L2" * inputs_in_l2,
        make,
        ours,
        {"SGLang": sglang},
        moved_bytes=2 * tokens * TOKEN_BYTES,
        decode_write=tokens == 64,
        inputs_in_l2=inputs_in_l2,
        speedups={"SGLang": 2.5} if tokens == 16384 else {},
    )


def read(cache, requests, length):
    total, lengths = requests * length, torch.full((requests,), length, device="cuda")
    cu_seqlens = torch.arange(requests + 1, dtype=torch.int32, device="cuda") * length

    def make():
        table = torch.randperm(PAGES, dtype=torch.int32, device="cuda")[: total // 64].view(requests, -1)
        return SimpleNamespace(cache=cache, table=table)

    def ours(a, backend):
        if requests == 1:
            return nsa_index_cache.gather(a.cache, a.table[0], total, backend=backend)
        return nsa_index_cache.gather(a.cache, a.table, total, cu_seqlens=cu_seqlens, backend=backend)

    def sglang(a):
        return peers.load("dsa_index_k_cache.py").GetKAndS.triton(POOL, a.cache, a.table, lengths, total, length)

    def vllm(a):
        keys, scales = (a.cache.new_empty(total, width) for width in (128, 4))
        gather = cuda_peers.cache_operator("cp_gather_indexer_k_quant_cache")
        gather(a.cache.view(PAGES, 64, TOKEN_BYTES), keys, scales, a.table, cu_seqlens)
        return keys, scales

    name = f"index `gather` {requests:,} x {length:,}"
    return Workload(name, make, ours, {"SGLang": sglang, "vLLM CUDA": vllm}, moved_bytes=2 * total * TOKEN_BYTES)


def random_keys(*shape):
    return torch.randn(*shape, 128, dtype=torch.bfloat16, device="cuda")


def sglang_quantize_store(cache, slots, keys):
    peers.load("triton_store_cache.py").triton_fused_store_indexer(keys, cache, slots, 64)


def quantize_and_write(tokens):
    cache = nsa_index_cache.allocate(PAGES, device="cuda")

    def make():
        slots = torch.randperm(PAGES * 64, dtype=torch.int32, device="cuda")[:tokens].clone()
        return SimpleNamespace(cache=cache, slots=slots, long_slots=slots.long(), keys=random_keys(tokens))

    def ours(a, backend):
        nsa_index_cache.quantize_store(a.cache, a.slots, a.keys, backend=backend)
        return a.cache

    def sglang(a):
        sglang_quantize_store(a.cache, a.slots, a.keys)
        return a.cache

    def vllm(a):
        write = cuda_peers.cache_operator("indexer_k_quant_and_cache")
        write(a.keys, a.cache.view(PAGES, 64, TOKEN_BYTES), a.long_slots, 128, "float32")
        return a.cache

    def decode(written):
        keys, scales = nsa_index_cache.reference.gather(written, torch.arange(PAGES, device="cuda"), PAGES * 64)
        return keys.float() * scales[:, None]

    return Workload(
        f"`quantize_store` {tokens:,} tokens",
        make,
        ours,
        {"SGLang": sglang, "vLLM CUDA": vllm},
        moved_bytes=tokens * (256 + TOKEN_BYTES),
        copy_limit=None,  # a scale is 4 bytes of a random sector, which DRAM must read and write whole
        speedups={"SGLang": 2.5} if tokens >= 16384 else {},
        decode_fp8=decode,
    )


def quantize(queries, heads):
    return Workload(
        f"`quantize` {queries:,} x {heads} x 128, `ue8m0`",
        lambda: SimpleNamespace(x=random_keys(queries, heads)),
        lambda a, backend: nsa_index_cache.quantize(a.x, ue8m0=True, backend=backend),
        {"SGLang": lambda a: peers.load("act_quant_triton.py").act_quant(a.x, 128, "ue8m0")},
        moved_bytes=queries * heads * (256 + TOKEN_BYTES),
        copy_limit=1.25,
    )


def scoring_inputs(lengths, queries_each, table_tokens, heads=64):
    """A cache of its own, with room for each request at the longest length."""
    (requests,), options = lengths.shape, {"dtype": torch.int32, "device": "cuda"}
    queries, pages_each = requests * queries_each, -(-int(lengths.max()) // 64)
    cache = nsa_index_cache.allocate(requests * pages_each, device="cuda")
    nsa_index_cache.quantize_store(cache, torch.arange(len(cache) * 64, **options), random_keys(len(cache) * 64))
    table = torch.full((requests, table_tokens // 64), -1, **options)
    table[:, :pages_each] = torch.randperm(len(cache), **options).view(requests, -1)
    return SimpleNamespace(
        cache=cache,
        table=table,
        q=nsa_index_cache.quantize(random_keys(queries, heads))[0],
        weights=torch.randn(queries, heads, device="cuda"),
        lengths=lengths.repeat_interleave(queries_each),
        cu_seqlens=torch.arange(requests + 1, **options) * queries_each if queries_each > 1 else None,
    )


def even_lengths(requests, context):
    return torch.full((requests,), context, dtype=torch.int32, device="cuda")


def agree_within_lengths(a, results, expected):
    seen = torch.arange(expected[0].shape[1], device="cuda") < a.lengths[:, None]
    return within(1e-2)(a, [results[0].where(seen, 0)], [expected[0].where(seen, 0)])


def scores(requests, queries_each, context, table_tokens=None, heads=64, uneven=False, fill=False, copy_limit=None):
    lengths, is_prefill = (uneven_lengths if uneven else even_lengths)(requests, context), queries_each > 4
    paged_scores = cuda_peers.paged_scores(lengths.repeat_interleave(queries_each), queries_each)

    def make():
        a = scoring_inputs(lengths, queries_each, table_tokens or context, heads)
        if is_prefill:  # DeepGEMM reads keys that were gathered first, which is not timed
            a.gathered, a.starts = nsa_index_cache.gather(a.cache, a.table[0], context), torch.zeros_like(a.lengths)
        return a

    def ours(a, backend):
        return nsa_index_cache.scores(
            a.cache, a.table, a.q, a.weights, a.lengths, cu_seqlens=a.cu_seqlens, fill=fill, backend=backend
        )[:, :context]

    def deep_gemm(a):
        if is_prefill:
            return cuda_peers.prefill_scores(*a.gathered, a.q, a.weights, a.starts, a.lengths)
        return paged_scores(a.cache, a.table, a.q, a.weights)[:, :context]

    def in_torch(a):
        q, weights = (each.unflatten(0, (requests, queries_each)) for each in (a.q, a.weights))
        return plain.index_scores(a.cache, a.table[:, : context // 64], q, weights)

    shape = f"{requests} x {queries_each:,}" if queries_each > 1 else requests
    name = f"`scores` {shape} x {'1,024 to ' * uneven}{context:,}" + f", {heads} heads" * (heads != 64)
    return Workload(
        name + (f" of a table for {table_tokens:,}" if table_tokens else "") + ", `fill=True`" * fill,
        make,
        ours,
        {"DeepGEMM": deep_gemm} | ({} if uneven or is_prefill else {"torch": in_torch}),
        moved_bytes=int(lengths.sum()) * (TOKEN_BYTES + 4 * queries_each),
        copy_limit=copy_limit,
        agree=agree_within_lengths,
    )


def workloads():
    cache = random_bytes(PAGES, 64 * TOKEN_BYTES)
    yield write(cache, 64)
    yield write(cache, 64, inputs_in_l2=True)
    yield write(cache, 16384)
    yield read(cache, 1, 8192)
    yield read(cache, 1, 131072)
    yield read(cache, 32, 32768)
    yield read(cache, 256, 1024)
    yield quantize_and_write(64)
    yield quantize_and_write(16384)
    yield quantize_and_write(65536)
    yield quantize(64, 64)
    yield quantize(4096, 64)
    yield scores(1, 1, 32768)
    yield scores(8, 1, 32768)
    yield scores(64, 1, 32768, copy_limit=1.2)
    yield scores(64, 1, 32768, fill=True, copy_limit=1.2)
    yield scores(64, 1, 131072, copy_limit=1.2)
    yield scores(64, 1, 131072, uneven=True)
    yield scores(64, 1, 2048)
    yield scores(64, 1, 2048, table_tokens=131072)
    yield scores(64, 2, 32768)
    yield scores(64, 4, 32768)
    yield scores(1, 4096, 32768)
    yield scores(1, 4096, 32768, heads=32)


def host_workloads():
    """A size is a number of tokens, or for `scores` the longest context."""
    cache, x = nsa_index_cache.allocate(128, device="cuda"), random_keys(SWEEP_SIZES)
    slots, (keys, scales) = torch.arange(SWEEP_SIZES, dtype=torch.int32, device="cuda"), nsa_index_cache.quantize(x)
    a, scored = scoring_inputs(even_lengths(16, 5120), 1, 5120), torch.empty(16 * SWEEP_SIZES, device="cuda")

    def scores(n):
        table, out = a.table[:, : -(-n // 64)], scored[: 16 * n].view(16, n)
        return partial(nsa_index_cache.scores, a.cache, table, a.q, a.weights, a.lengths, max_len=n, out=out)

    set_both = peers.load("dsa_index_k_cache.py").SetKAndS.triton
    yield HostWorkload(
        "`store`",
        lambda n: partial(nsa_index_cache.store, cache, slots[:n], keys[:n], scales[:n]),
        {"SGLang": partial(set_both, POOL, cache, slots[:64].long(), keys[:64], scales[:64])},
    )
    yield HostWorkload(
        "`quantize_store`",
        lambda n: partial(nsa_index_cache.quantize_store, cache, slots[:n], x[:n]),
        {"SGLang": partial(sglang_quantize_store, cache, slots[:64], x[:64])},
    )
    yield HostWorkload("`quantize`", lambda n: partial(nsa_index_cache.quantize, x[:n], out=(keys[:n], scales[:n])))
    yield HostWorkload(
        "`gather`", lambda n: partial(nsa_index_cache.gather, cache, slots[:128], n, out=(keys[:n], scales[:n]))
    )
    yield HostWorkload("`scores`", scores, size=256)
