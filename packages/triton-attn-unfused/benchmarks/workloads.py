"""Dense: float16, as batch x heads x length x dim. Sparse: bfloat16 MLA, as queries x heads, with 2,048 slots each."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_attn_unfused as attn
from benchkit import peers, plain
from benchkit.workload import HostWorkload, Workload, within

K, CONTEXT, SCALE = 2048, 32768, 576**-0.5


def half(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def eager_scores(a):
    return (a.q * a.q.shape[3] ** -0.5).transpose(1, 2) @ a.k.permute(0, 2, 3, 1)


def eager_softmax(scores):
    return scores.softmax(-1)  # sums in float32


def eager_weighted_sum(probs, v):
    return (probs @ v.transpose(1, 2)).transpose(1, 2)


def sdpa(kernel, causal):
    def call(a):
        q, k, v = (tensor.transpose(1, 2) for tensor in (a.q, a.k, a.v))
        with sdpa_kernel(kernel):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)

    return call


def workload(title, shape, ours, peers, matrix=None):
    batch, heads, length, dim = shape

    def make():
        q, k, v = half(3, batch, length, heads, dim)
        return SimpleNamespace(q=q, k=k, v=v, matrix=matrix and matrix(half(batch, heads, length, length)))

    name = f"{title} {' x '.join(f'{size:,}' for size in shape)}"
    return Workload(name, make, ours, peers, 8 * batch * heads * length * dim, data_movement=False, tolerance=1e-2)


def stages(shape):
    yield workload(
        "`scores`",
        shape,
        lambda a, backend: attn.scores(a.q, a.k, dtype=torch.float16, backend=backend),
        {"torch": eager_scores},
    )
    yield workload(
        "`softmax`",
        shape,
        lambda a, backend: attn.softmax(a.matrix, backend=backend),
        {"torch": lambda a: eager_softmax(a.matrix)},
        matrix=lambda scores: 4 * scores,
    )
    yield workload(
        "`weighted_sum`",
        shape,
        lambda a, backend: attn.weighted_sum(a.matrix, a.v, backend=backend),
        {"torch": lambda a: eager_weighted_sum(a.matrix, a.v)},
        matrix=lambda scores: eager_softmax(4 * scores),
    )


def attention(shape, causal=False):
    return workload(
        "causal `attention`" if causal else "`attention`",
        shape,
        lambda a, backend: attn.attention(a.q, a.k, a.v, causal=causal, backend=backend),
        {
            "SDPA flash": sdpa(SDPBackend.FLASH_ATTENTION, causal),
            "SDPA cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION, causal),
        },
    )


def sparse_inputs(queries, heads, requests, fp8=False):
    """Each query has 2,048 of its request's 32,768 slots, in order."""
    chosen = torch.rand(queries, CONTEXT, device="cuda").topk(K).indices.sort().values
    slots = chosen + torch.arange(queries, device="cuda")[:, None] % requests * CONTEXT
    cache = torch.randn(requests * CONTEXT, 1, 576, dtype=torch.bfloat16, device="cuda")
    if fp8:
        parts = cache[..., :512].to(torch.float8_e4m3fn), torch.ones(len(cache), 1, 4, device="cuda"), cache[..., 512:]
        cache = torch.cat([part.view(torch.uint8) for part in parts], 2)
    q = torch.randn(queries, heads, 576, dtype=torch.bfloat16, device="cuda")
    return SimpleNamespace(q=q, cache=cache, slots=slots.int(), lengths=slots.new_full((queries,), K).int())


def sglang_decode(a):
    decode = peers.load("triton_sparse_mla_decode.py").triton_sparse_mla_decode_splitk
    # It would not split 128 heads, and its unsplit kernel does not compile with Triton 3.6.
    splits = 2 if a.q.shape[1] == 128 else None
    return decode(a.q[..., :512], a.q[..., 512:], a.cache, a.slots[:, None], SCALE, kv_splits=splits)[0]


def sglang_prefill(a):
    prefill = peers.load("triton_sparse_mla_prefill.py").sparse_mla_prefill
    return prefill(a.q, a.cache, a.slots, SCALE, topk_length=a.lengths)


def sparse(queries, heads, speedups=None, fp8=False, probs=False):
    function = attn.sparse_attention_with_probs if probs else attn.sparse_attention
    prefill = queries > 256
    rivals = {}
    if not fp8:
        rivals["torch"] = lambda a: plain.sparse_attention(a.q, a.cache[:, 0], a.slots)
    if not probs:
        rivals["SGLang"] = sglang_prefill if prefill else sglang_decode
    return Workload(
        f"`{function.__name__}` {queries:,} x {heads}" + ", one request" * prefill + ", fp8 cache" * fp8,
        partial(sparse_inputs, queries, heads, 1 if prefill else queries, fp8),
        lambda a, backend: function(a.q, a.cache, a.cache if fp8 else a.cache[..., :512], a.slots, backend=backend),
        rivals,
        moved_bytes=queries * K * (656 if fp8 else 1152),
        data_movement=False,
        speedups=speedups or {},
        agree=within(2e-2),
    )


def workloads():
    short, medium, long = (32, 12, 512, 64), (2, 32, 2048, 128), (1, 32, 8192, 128)
    yield from stages(short)
    yield from stages(medium)
    yield from map(attention, (short, medium, long))
    yield attention(medium, causal=True)
    yield sparse(1, 16, {"SGLang": 1.0})
    yield sparse(64, 16, {"SGLang": 1.25})
    yield sparse(64, 128, {"torch": 2.0})
    yield sparse(4096, 16, {"SGLang": 1.1})
    yield sparse(4096, 128, {"torch": 2.0})
    yield sparse(64, 16, fp8=True)
    yield sparse(64, 128, fp8=True)
    yield sparse(64, 16, probs=True)


def host_workloads():
    q, out = torch.randn(2, 8, 1, 8, 64, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 8, 64, 8, 64, dtype=torch.float16, device="cuda")
    yield HostWorkload("`attention`", partial(attn.attention, q, k, v, out=out))
    a, out = sparse_inputs(1, 16, 1), torch.empty(1, 16, 512, dtype=torch.bfloat16, device="cuda")
    ours = partial(attn.sparse_attention, a.q, a.cache, a.cache[..., :512], a.slots, out=out)
    yield HostWorkload("`sparse_attention`", ours, {"SGLang": partial(sglang_decode, a)})
