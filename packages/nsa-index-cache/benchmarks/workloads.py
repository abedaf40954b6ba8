"""Keys of 128 in pages of 64, to random slots and from shuffled pages of a cache of 2 million tokens."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

import nsa_index_cache
from benchkit import cuda_peers, peers, plain
from benchkit.workload import SWEEP_SIZES, HostWorkload, Workload, uneven_lengths, within
from nsa_index_cache import compat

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


def unquantized_scores(requests, context):
    def make():
        a = scoring_inputs(even_lengths(requests, context), 1, context)
        a.cache, a.q = random_keys(len(a.cache), 64), random_keys(requests, 64)
        return a

    def in_torch(a):
        products = (a.q @ a.cache[a.table].flatten(1, 2).mT).relu_()
        return (a.weights.bfloat16()[:, None] @ products)[:, 0].float()

    return Workload(
        f"`scores` {requests} x {context:,}, bfloat16 keys",
        make,
        lambda a, backend: nsa_index_cache.scores(a.cache, a.table, a.q, a.weights, a.lengths, backend=backend),
        {"torch": in_torch},
        moved_bytes=requests * context * (256 + 4),
        copy_limit=None,
        agree=within(1e-2),
    )


def packed_inputs(requests, queries_each, context, heads=64):
    """Each request's queries are its last positions."""
    query = torch.arange(requests * queries_each, dtype=torch.int32, device="cuda")
    starts, lengths = query // queries_each * context, query % queries_each + (context - queries_each + 1)
    return SimpleNamespace(
        kv=nsa_index_cache.quantize(random_keys(requests * context)),
        q=nsa_index_cache.quantize(random_keys(len(query), heads))[0],
        weights=torch.randn(len(query), heads, device="cuda"),
        starts=starts,
        ends=starts + lengths,
        lengths=lengths,
        max_len=context,
    )


def packed_scores(requests, queries_each, context, heads=64):
    def ours(a, backend):
        given = *a.kv, a.q, a.weights, a.starts, a.ends
        return nsa_index_cache.packed_scores(*given, max_len=context, fill=False, backend=backend)

    def deep_gemm(a):
        return cuda_peers.prefill_scores(*a.kv, a.q, a.weights, a.starts, a.ends)[:, :context]

    return Workload(
        f"`packed_scores` {requests} x {queries_each:,} x {context:,}" + f", {heads} heads" * (heads != 64),
        partial(packed_inputs, requests, queries_each, context, heads),
        ours,
        {"DeepGEMM": deep_gemm},
        moved_bytes=requests * context * (TOKEN_BYTES + 4 * queries_each),
        copy_limit=None,
        agree=agree_within_lengths,
    )


def packed_drop_in(function, a):
    """The call, with its arguments bound."""
    if function is compat.deep_gemm.fp8_mqa_logits:  # as SGLang asks: a column for each key
        return partial(function, a.q, a.kv, a.weights, a.starts, a.ends, clean_logits=False)
    return partial(function, (a.q, None), a.kv, a.weights, a.starts, a.ends, a.max_len)


def paged_drop_in(function, a):
    q, lengths = (each.unflatten(0, (len(a.table), -1)) for each in (a.q, a.lengths))
    q = q if function is compat.deep_gemm.fp8_paged_mqa_logits else (q, None)
    cache = a.cache.view(-1, 64, 1, TOKEN_BYTES)
    return partial(function, q, cache, a.weights, lengths, a.table, None, a.table.shape[1] * 64)


def drop_in_name(function):
    return f"`{function.__module__.rpartition('.')[2]}.{function.__name__}`"


def drop_in(bind, function, native):
    """It is checked against the native call's reference."""
    operation, _, shape = native.name.partition(" ")
    return replace(
        native,
        name=f"{drop_in_name(function)} {shape}",
        ours=lambda a, backend: native.ours(a, backend) if backend == "torch" else bind(function, a)(),
        peers={"DeepGEMM": native.peers["DeepGEMM"]},
        operation=operation,
        native=partial(native.ours, backend="triton"),
    )


def move(count, pairs):
    caches = list(random_bytes(count, 1024, 64 * TOKEN_BYTES))

    def make():
        return SimpleNamespace(caches=caches, slots=torch.randperm(1024 * 64, device="cuda")[: 2 * pairs].view(2, -1))

    def ours(a, backend):
        nsa_index_cache.move(a.caches, *a.slots, disjoint=True, backend=backend)
        return a.caches

    name = f"`move` {pairs:,} slots in {count} caches, disjoint"
    return Workload(name, make, ours, {}, moved_bytes=2 * count * pairs * TOKEN_BYTES, copy_limit=1.25)


def workloads():
    cache = random_bytes(PAGES, 64 * TOKEN_BYTES)
    yield write(cache, 64)
    yield write(cache, 64, inputs_in_l2=True)
    yield write(cache, 16384)
    yield read(cache, 1, 8192)
    yield read(cache, 1, 131072)
    yield read(cache, 32, 32768)
    yield read(cache, 256, 1024)
    yield move(61, 4096)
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
    yield unquantized_scores(1, 32768)
    yield unquantized_scores(64, 32768)
    yield packed_scores(1, 1024, 2048)
    yield packed_scores(1, 4096, 4096)
    yield packed_scores(1, 4096, 32768)
    yield packed_scores(1, 4096, 32768, heads=32)
    yield packed_scores(8, 509, 8191)
    yield drop_in(packed_drop_in, compat.deep_gemm.fp8_mqa_logits, packed_scores(1, 4096, 32768))
    yield drop_in(packed_drop_in, compat.vllm.fp8_fp4_mqa_logits, packed_scores(8, 509, 8191))
    yield drop_in(paged_drop_in, compat.deep_gemm.fp8_paged_mqa_logits, scores(1, 1, 32768))
    yield drop_in(paged_drop_in, compat.vllm.fp8_fp4_paged_mqa_logits, scores(64, 2, 32768))


def host_drop_in(bind, function, inputs):
    """It allocates its result and takes views, so the limit for a bare launch does not apply."""
    return HostWorkload(drop_in_name(function), lambda n: bind(function, inputs(n)), size=256, limit=None)


def host_workloads():
    """A size is a number of tokens, or for scores the longest context."""
    cache, x = nsa_index_cache.allocate(128, device="cuda"), random_keys(SWEEP_SIZES)
    slots, (keys, scales) = torch.arange(SWEEP_SIZES, dtype=torch.int32, device="cuda"), nsa_index_cache.quantize(x)
    a, scored = scoring_inputs(even_lengths(16, 5120), 1, 5120), torch.empty(16 * SWEEP_SIZES, device="cuda")
    prefill = packed_inputs(1, 16, 256)

    def scores(n):
        table, out = a.table[:, : -(-n // 64)], scored[: 16 * n].view(16, n)
        return partial(nsa_index_cache.scores, a.cache, table, a.q, a.weights, a.lengths, max_len=n, out=out)

    def packed(n):
        return SimpleNamespace(**vars(prefill) | {"kv": (keys[:n], scales[:n]), "max_len": n})

    def paged(n):
        return SimpleNamespace(**vars(a) | {"table": a.table[:, : -(-n // 64)]})

    def packed_scores(n):
        given = keys[:n], scales[:n], prefill.q, prefill.weights, prefill.starts, prefill.ends
        return partial(nsa_index_cache.packed_scores, *given, out=scored[: 16 * n].view(16, n))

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
    layers, free_slots = [nsa_index_cache.allocate(160, device="cuda") for _ in range(2)], slots + SWEEP_SIZES
    yield HostWorkload(
        "`move`, 2 caches, disjoint",
        lambda n: partial(nsa_index_cache.move, layers, slots[:n], free_slots[:n], disjoint=True),
    )
    yield HostWorkload("`scores`", scores, size=256)
    yield HostWorkload("`packed_scores`", packed_scores, size=256)
    yield host_drop_in(packed_drop_in, compat.deep_gemm.fp8_mqa_logits, packed)
    yield host_drop_in(packed_drop_in, compat.vllm.fp8_fp4_mqa_logits, packed)
    yield host_drop_in(paged_drop_in, compat.deep_gemm.fp8_paged_mqa_logits, paged)
    yield host_drop_in(paged_drop_in, compat.vllm.fp8_fp4_paged_mqa_logits, paged)
