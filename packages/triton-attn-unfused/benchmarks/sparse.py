"""bfloat16 MLA, as queries x heads, with 2,048 slots each."""

from functools import partial
from types import SimpleNamespace

import torch

import triton_attn_unfused as attn
from benchkit import cuda_peers, peers, plain
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload, within

K, CONTEXT, SCALE = 2048, 32768, 576**-0.5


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
    flash_mla, rivals, yardsticks = cuda_peers.sparse_attention(), {}, {}
    if not probs:
        rivals["FlashMLA"] = lambda a: flash_mla(a.padded_q, a.cache, a.slots)[:, :heads]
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


def workloads():
    yield sparse(1, 16, {"SGLang": 1.0})
    yield sparse(64, 16, {"SGLang": 1.25})
    yield sparse(4096, 16, {"SGLang": 1.1})
    yield sparse(64, 64)
    yield sparse(4096, 64)
    yield sparse(64, 128, {"torch": 2.0})
    yield sparse(256, 128)
    yield sparse(4096, 128, {"torch": 2.0})
    for queries, heads in [(64, 16), (64, 64), (64, 128), (256, 128)]:
        yield sparse(queries, heads, fp8=True)
    yield sparse(64, 16, probs=True)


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
