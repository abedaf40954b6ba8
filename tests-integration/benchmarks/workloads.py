"""The whole sparse decode step, from fp8 index queries to the attention output, at DeepSeek-V3.2's sizes."""

from functools import partial
from types import SimpleNamespace

import torch

import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from benchkit import plain
from benchkit.workload import Workload, within

K, HEADS, INDEX_HEADS = 2048, 16, 64


def step_inputs(requests, context):
    """Requests of one length, on shuffled pages of 64."""
    tokens, options = requests * context, {"dtype": torch.int32, "device": "cuda"}
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    index_cache = nsa_index_cache.allocate(tokens // 64, device="cuda")
    nsa_index_cache.quantize_store(index_cache, torch.arange(tokens, **options), random(tokens, 128))
    return SimpleNamespace(
        index_cache=index_cache,
        latents=random(tokens, 1, 576),
        table=torch.randperm(tokens // 64, **options).view(requests, -1),
        lengths=torch.full((requests,), context, **options),
        index_q=nsa_index_cache.quantize(random(requests, INDEX_HEADS, 128))[0],
        weights=random(requests, INDEX_HEADS).float(),
        q=random(requests, HEADS, 576),
    )


def ours(a, backend):
    scores = nsa_index_cache.scores(
        a.index_cache, a.table, a.index_q, a.weights, a.lengths, fill=False, backend=backend
    )
    slots = sparse_pagetable.topk_slots(scores, K, a.table, page_size=64, lengths=a.lengths, backend=backend)
    return triton_attn_unfused.sparse_attention(a.q, a.latents, a.latents[..., :512], slots, backend=backend)[0], slots


def in_torch(a):
    scores = plain.index_scores(a.index_cache, a.table, a.index_q[:, None], a.weights[:, None])
    positions = scores.topk(K, sorted=False).indices
    slots = a.table.gather(1, positions // 64) * 64 + positions % 64
    return plain.sparse_attention(a.q, a.latents[:, 0], slots)[0], slots


def agree(a, results, expected):
    """Near-ties may fall either way, so the choice must nearly match, and the output must match that choice."""
    attended = triton_attn_unfused.reference.sparse_attention(a.q, a.latents, a.latents[..., :512], results[1])
    return torch.isin(expected[1], results[1]).float().mean() > 0.98 and within(2e-2)(a, results, attended)


def step(requests, context, speedup=None):
    return Workload(
        f"decode step {requests} x {context:,}",
        partial(step_inputs, requests, context),
        ours,
        {"torch": in_torch},
        moved_bytes=requests * (context * 132 + K * 1152),
        copy_limit=None,
        speedups={"torch": speedup} if speedup else {},
        agree=agree,
        operation="decode step",
    )


def workloads():
    yield step(1, 32768)
    yield step(64, 32768, speedup=10)
    yield step(256, 32768)
    yield step(1, 131072)
    yield step(64, 131072)


def host_workloads():
    """None: the step is meant to be replayed as a graph, and each package times its own eager calls."""
    return []
