"""bfloat16 MLA, as queries x heads, with 2,048 slots each."""

import functools
from functools import partial
from types import SimpleNamespace

import torch

import triton_attn_unfused as attn
from benchkit import cuda_peers, peers, plain
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload, within
from triton_attn_unfused._runtime.row_formats import E4M3, E8M0, FLOAT32, FORMATS
from triton_attn_unfused._runtime.torch_row_formats import row_sections
from triton_attn_unfused.compat import flash_mla

K, CONTEXT, SCALE = 2048, 32768, 576**-0.5
FP8 = torch.float8_e4m3fn
FLASH_MLA_ON_HOPPER = ("v32", "v4")


def sparse_inputs(queries, heads, requests, fp8=False):
    """Each query has 2,048 of its request's 32,768 slots, in order."""
    chosen = torch.rand(queries, CONTEXT, device="cuda").topk(K).indices.sort().values
    slots = chosen + torch.arange(queries, device="cuda")[:, None] % requests * CONTEXT
    cache = torch.randn(requests * CONTEXT, 1, 576, dtype=torch.bfloat16, device="cuda")
    q = torch.randn(queries, heads, 576, dtype=torch.bfloat16, device="cuda")
    a = SimpleNamespace(q=q, cache=cache, slots=slots.int(), lengths=slots.new_full((queries,), K).int())
    if fp8:
        parts = cache[..., :512].to(torch.float8_e4m3fn), torch.ones(len(cache), 1, 4, device="cuda"), cache[..., 512:]
        a.cache, a.decoded = torch.cat([part.view(torch.uint8) for part in parts], 2), cache
        a.decoded[..., :512] = parts[0]
    a.padded_q = cuda_peers.padded_heads(q, a.cache)
    return a


def sglang_decode(a):
    decode = peers.load("triton_sparse_mla_decode.py").triton_sparse_mla_decode_splitk
    return decode(a.q[..., :512], a.q[..., 512:], a.cache, a.slots[:, None], SCALE)[0]


def sglang_prefill(a):
    prefill = peers.load("triton_sparse_mla_prefill.py").sparse_mla_prefill
    return prefill(a.q, a.cache, a.slots, SCALE, topk_length=a.lengths)


def sparse(queries, heads, speedups=None, fp8=False, probs=False):
    function = attn.sparse_attention_with_probs if probs else attn.sparse_attention
    prefill = queries > 256
    attend, rivals, yardsticks = cuda_peers.sparse_attention(), {}, {}
    if not probs:
        rivals["FlashMLA"] = lambda a: attend(a.padded_q, a.cache, a.slots)[:, :heads]
    if speedups or probs:
        rivals["torch"] = lambda a: plain.sparse_attention(a.q, a.cache[:, 0], a.slots)
    if heads == 16 and not probs:
        rivals["SGLang"] = sglang_prefill if prefill else sglang_decode
    if heads == 16 and fp8:
        yardsticks["our bf16 cache"] = lambda a: function(a.q, a.decoded, a.decoded[..., :512], a.slots)
    return Workload(
        f"`{function.__name__}` {queries:,} x {heads}" + ", one request" * prefill + ", fp8 cache" * fp8,
        partial(sparse_inputs, queries, heads, 1 if prefill else queries, fp8),
        lambda a, backend: function(a.q, a.cache, a.cache if fp8 else a.cache[..., :512], a.slots, backend=backend),
        rivals,
        moved_bytes=queries * K * (656 if fp8 else 1152),
        data_movement=False,
        keeps_up=True,
        speedups=speedups or {},
        yardsticks=yardsticks,
        agree=within(2e-2),
    )


def forward_and_backward(queries, heads):
    def gradients(attend, a):
        leaves = [tensor.detach().requires_grad_() for tensor in (a.q, a.cache[:, 0])]
        return torch.autograd.grad(attend(*leaves, a.slots)[0], leaves, a.q[..., :512])

    def attend(q, latents, slots, backend):
        return attn.sparse_attention(q, latents, latents[:, :512], slots, backend=backend)

    def all_near(inputs, results, expected):
        return all(within(2e-2)(inputs, *pair) for pair in zip(zip(results), zip(expected), strict=True))

    title = "`sparse_attention` and its backward pass"
    return Workload(
        f"{title} {queries:,} x {heads}, one request",
        partial(sparse_inputs, queries, heads, 1),
        lambda a, backend: gradients(partial(attend, backend=backend), a),
        {"torch": partial(gradients, plain.sparse_attention)},
        moved_bytes=queries * K * 1152,
        data_movement=False,
        speedups={"torch": 2.0},
        calls_per_graph=0,
        agree=all_near,
        operation=title,
    )


def quantized_pages(format, num_slots):
    """Random codes, none of them NaN, with scales of 2^-6."""
    row = FORMATS[format]
    cache = torch.randint(256, (num_slots // 64, 64, 1, row.row_bytes), dtype=torch.uint8, device="cuda") & 0xEF
    _, scales, rope = row_sections(cache, row, paged=True)
    scale_bytes = {FLOAT32: [0, 0, 0x80, 0x3C], E8M0: [121] * 4, E4M3: [0x08] * 4}[row.scale]
    scales.copy_(torch.tensor(scale_bytes).repeat(row.scale_bytes // 4))
    rope.copy_(torch.randn(*rope.shape[:2], 64, device="cuda").bfloat16().view(torch.uint8)[..., : 2 * row.rope])
    return cache


def v4_decode(queries, heads, format, extra_format, top=512, drop_in=False):
    """A window of 128 slots in one cache, and a top k of 8,192 compressed keys in another, with sinks and counts."""
    cache, extra_cache = quantized_pages(format, 4096 * queries), quantized_pages(extra_format, 8192 * queries)
    request, sinks = torch.arange(queries, device="cuda")[:, None], torch.randn(heads, device="cuda")
    counts, extra_counts = (torch.full([queries], k, device="cuda").int() for k in (128, top))
    schedule = functools.cache(lambda module: module.get_mla_metadata()[0])

    def make():
        window = request * 4096 + torch.randint(3968, (queries, 1), device="cuda") + torch.arange(128, device="cuda")
        chosen = request * 8192 + torch.rand(queries, 8192, device="cuda").topk(top).indices.sort().values
        q = torch.randn(queries, heads, 512, dtype=torch.bfloat16, device="cuda")
        return SimpleNamespace(q=q, padded_q=cuda_peers.padded_heads(q, cache), slots=window.int(), extra=chosen.int())

    def native(a, backend="triton"):
        extra = {"extra_cache": extra_cache, "extra_slots": a.extra, "extra_counts": extra_counts}
        options = {"paged": True, "format": format, "extra_format": extra_format, "sinks": sinks, "counts": counts}
        return attn.sparse_attention(a.q, cache, cache, a.slots, **extra, **options, backend=backend)

    def through(module, a, q, sinks):
        extra = {"extra_k_cache": extra_cache, "extra_indices_in_kvcache": a.extra[:, None]}
        options = {"attn_sink": sinks, "topk_length": counts, "extra_topk_length": extra_counts, **extra}
        return module.flash_mla_with_kvcache(
            q[:, None],
            cache,
            None,
            None,
            512,
            schedule(module),
            is_fp8_kvcache=True,
            indices=a.slots[:, None],
            **options,
        )[0][:, 0, :heads]

    def ours(a, backend):
        return through(flash_mla, a, a.q, sinks) if drop_in and backend == "triton" else native(a, backend)

    padded_sinks = torch.nn.functional.pad(sinks, (0, -heads % 64))
    rivals = {"FlashMLA": lambda a: through(cuda_peers.flash_mla(), a, a.padded_q, padded_sinks)}
    name = "flash_mla_with_kvcache" if drop_in else "sparse_attention"
    return Workload(
        f"`{name}` {queries} x {heads}, 128 `{format}` and {top:,} `{extra_format}` slots",
        make,
        ours,
        rivals if format in FLASH_MLA_ON_HOPPER else {},
        moved_bytes=queries * (128 * cache.shape[3] + top * extra_cache.shape[3]),
        data_movement=False,
        keeps_up=True,
        agree=within(2e-2),
        native=native if drop_in else None,
    )


def prefill_drop_in(queries, heads):
    def native(a, backend="triton"):
        return attn.sparse_attention(a.q, a.cache, a.cache[..., :512], a.slots, backend=backend)

    def through(module, a):
        return module.flash_mla_sparse_fwd(a.q, a.cache, a.slots[:, None], SCALE)

    return Workload(
        f"`flash_mla_sparse_fwd` {queries:,} x {heads}, one request",
        partial(sparse_inputs, queries, heads, 1),
        lambda a, backend: through(flash_mla, a) if backend == "triton" else native(a, backend),
        {"FlashMLA": lambda a: through(cuda_peers.flash_mla(), a)},
        moved_bytes=queries * K * 1152,
        data_movement=False,
        agree=within(2e-2),
        native=native,
    )


def scaled_fp8(queries, heads, kv_heads, dim):
    """Grouped heads on pages of fp8, beside the same keys in bfloat16."""
    caches = torch.randn(2, queries * 512, 16, kv_heads, dim, dtype=torch.bfloat16, device="cuda").to(FP8)
    decoded, options = caches.bfloat16(), {"paged": True, "k_scale": 1.0, "v_scale": 1.0}

    def make():
        chosen = torch.rand(queries, 8192, device="cuda").topk(K).indices.sort().values
        q = torch.randn(queries, heads, dim, dtype=torch.bfloat16, device="cuda")
        return SimpleNamespace(q=q, slots=(chosen + torch.arange(queries, device="cuda")[:, None] * 8192).int())

    return Workload(
        f"`sparse_attention` {queries} x {heads} on {kv_heads} x {dim}, scaled fp8 cache",
        make,
        lambda a, backend: attn.sparse_attention(a.q, *caches, a.slots, backend=backend, **options),
        {},
        moved_bytes=queries * K * kv_heads * dim * 2,
        data_movement=False,
        yardsticks={"our bf16 cache": lambda a: attn.sparse_attention(a.q, *decoded, a.slots, paged=True)},
        agree=within(2e-2),
    )


def merge(shards, queries, heads):
    def make():
        outs = torch.randn(shards, queries, heads, 512, dtype=torch.bfloat16, device="cuda")
        return SimpleNamespace(outs=outs, lses=torch.randn(shards, queries, heads, device="cuda"))

    return Workload(
        f"`merge` {shards} shards of {queries:,} x {heads}",
        make,
        lambda a, backend: attn.merge(a.outs, a.lses, backend=backend),
        {"torch": lambda a: ((a.lses.softmax(0)[..., None].bfloat16() * a.outs).sum(0), a.lses.logsumexp(0))},
        moved_bytes=(shards + 1) * queries * heads * 1024,
        agree=within(1e-2),
    )


def workloads():
    yield sparse(1, 16, {"SGLang": 1.0})
    yield sparse(64, 16, {"SGLang": 1.25})
    yield sparse(4096, 16, {"SGLang": 1.1})
    yield sparse(64, 64)
    yield sparse(4096, 64)
    yield sparse(64, 128, {"torch": 2.0})
    yield sparse(256, 128)
    yield sparse(4096, 128, {"torch": 2.0})
    yield forward_and_backward(4096, 64)
    for queries, heads in [(64, 16), (64, 64), (64, 128), (256, 128)]:
        yield sparse(queries, heads, fp8=True)
    yield sparse(64, 16, probs=True)
    for queries, heads in [(1, 64), (16, 64), (64, 16), (64, 64), (256, 64)]:
        yield v4_decode(queries, heads, "v4", "v4")
    yield v4_decode(64, 128, "v4", "v4", top=1024)
    yield v4_decode(64, 64, "v41", "v41")
    yield v4_decode(64, 64, "v41", "v41_fp4")
    yield v4_decode(64, 64, "v4", "v4", drop_in=True)
    yield prefill_drop_in(4096, 128)
    yield scaled_fp8(64, 32, 8, 128)
    yield merge(4, 1024, 64)


def host_workloads():
    a, out = sparse_inputs(8, 16, 1), torch.empty(8, 16, 512, dtype=torch.bfloat16, device="cuda")
    caches = a.cache, a.cache[..., :512]

    def inputs(n):
        """Each size is another pair of 1 to 8 queries and 1,424 to 2,048 slots, all of which are split."""
        queries, k = (n - 1) % 8 + 1, K - SWEEP_SIZES // 8 + (n + 7) // 8
        return a.q[:queries], *caches, a.slots[:queries, :k]

    one_query = {"size": SWEEP_SIZES - 7, "limit": TWO_LAUNCHES}
    yield HostWorkload(
        "`sparse_attention`",
        lambda n: partial(attn.sparse_attention, *inputs(n), out=out[: (n - 1) % 8 + 1]),
        {"SGLang": partial(sglang_decode, sparse_inputs(1, 16, 1))},
        **one_query,
    )
    yield HostWorkload(
        "`sparse_attention_with_probs`", lambda n: partial(attn.sparse_attention_with_probs, *inputs(n)), **one_query
    )
    outs, lses = (
        torch.randn(2, SWEEP_SIZES, 16, 512, device="cuda").half(),
        torch.randn(2, SWEEP_SIZES, 16, device="cuda"),
    )
    merged = torch.empty_like(outs[0])
    yield HostWorkload("`merge`", lambda n: partial(attn.merge, outs[:, :n], lses[:, :n], out=merged[:n]))

    pages, schedule = quantized_pages("v32", CONTEXT), flash_mla.get_mla_metadata()[0]

    def decode(n):
        q, _, _, slots = inputs(n)
        options = {"is_fp8_kvcache": True, "indices": slots[:, None]}
        return partial(flash_mla.flash_mla_with_kvcache, q[:, None], pages, None, None, 512, schedule, **options)

    yield HostWorkload("`flash_mla_with_kvcache`", decode, size=one_query["size"], limit=None)
