"""The whole sparse decode step, from fp8 index queries to the attention output, at DeepSeek-V3.2's sizes."""

from functools import partial
from types import SimpleNamespace

import torch

import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from benchkit import cuda_peers, peers, plain
from benchkit.workload import Workload, uneven_lengths, within

K, INDEX_HEADS = 2048, 64


def step_inputs(lengths, context, heads, fp8):
    """Requests on shuffled pages of 64, with room for `context` tokens each."""
    (requests,), options = lengths.shape, {"dtype": torch.int32, "device": "cuda"}
    random, slots = (
        partial(torch.randn, dtype=torch.bfloat16, device="cuda"),
        torch.arange(requests * context, **options),
    )
    index_cache, latents, q = (
        nsa_index_cache.allocate(len(slots) // 64, device="cuda"),
        random(len(slots), 1, 576),
        random(requests, heads, 576),
    )
    nsa_index_cache.quantize_store(index_cache, slots, random(len(slots), 128))
    if fp8:
        rows, latents = latents, latents.new_empty(len(slots), 1, 656, dtype=torch.uint8)
        kv_copy.scatter_mla_fp8(latents, slots, *rows.split(512, 2))
    return SimpleNamespace(
        index_cache=index_cache,
        latents=latents,
        table=torch.randperm(len(slots) // 64, **options).view(requests, -1),
        lengths=lengths,
        index_q=nsa_index_cache.quantize(random(requests, INDEX_HEADS, 128))[0],
        weights=random(requests, INDEX_HEADS).float(),
        q=q,
        # For the CUDA peers.
        padded_q=cuda_peers.padded_heads(q, latents),
        rows=torch.arange(requests, **options),
        starts=torch.zeros_like(lengths),
    )


def attend(a, slots, backend):
    values = a.latents[..., :512] if a.latents.dtype == a.q.dtype else a.latents
    return triton_attn_unfused.sparse_attention(a.q, a.latents, values, slots, backend=backend)


def ours(a, backend):
    scores = nsa_index_cache.scores(
        a.index_cache, a.table, a.index_q, a.weights, a.lengths, fill=False, backend=backend
    )
    slots = sparse_pagetable.topk_slots(scores, K, a.table, page_size=64, lengths=a.lengths, backend=backend)
    return attend(a, slots, backend)[0], slots


def in_cuda(deep_gemm, flash_mla, a):
    """As vLLM runs it. Only its lookup of slots is a Triton kernel."""
    scores = deep_gemm(a.index_cache, a.table, a.index_q, a.weights)
    *_, topk = cuda_peers.topk_kernels(len(scores), K).values()
    lookup = peers.load("sparse_utils.py").triton_convert_req_index_to_global_index
    slots = lookup(a.rows, a.table, topk(scores, a.starts, a.lengths), BLOCK_SIZE=64)
    return flash_mla(a.padded_q, a.latents, slots)[:, : a.q.shape[1]], slots


def in_torch(a):
    scores = plain.index_scores(a.index_cache, a.table, a.index_q[:, None], a.weights[:, None])
    positions = scores.topk(K, sorted=False).indices
    slots = a.table.gather(1, positions // 64) * 64 + positions % 64
    return plain.sparse_attention(a.q, a.latents[:, 0], slots)[0], slots


def agree(a, results, expected):
    """Near-ties may fall either way, so the choice must nearly match, and the output must match that choice."""
    attended = attend(a, results[1], "torch")
    return torch.isin(expected[1], results[1]).float().mean() > 0.98 and within(2e-2)(a, results, attended)


def step(requests, context, heads=16, fp8=False, uneven=False, **speedups):
    lengths = uneven_lengths(requests, context) if uneven else torch.full((requests,), context, device="cuda").int()
    contenders = {"CUDA": partial(in_cuda, cuda_peers.paged_scores(lengths, 1), cuda_peers.sparse_attention())}
    return Workload(
        f"decode step {requests} x {'1,024 to ' * uneven}{context:,}, {heads} heads" + ", fp8 cache" * fp8,
        partial(step_inputs, lengths, context, heads, fp8),
        ours,
        contenders | ({"torch": in_torch} if "torch" in speedups else {}),
        moved_bytes=int(lengths.sum()) * 132 + int(lengths.clamp(max=K).sum()) * (656 if fp8 else 1152),
        copy_limit=None,
        speedups={"CUDA": 1.0} | speedups,
        agree=agree,
        operation="decode step",
    )


def workloads():
    yield step(1, 32768)
    yield step(64, 32768, CUDA=1.1, torch=10)
    yield step(256, 32768)
    yield step(1, 131072)
    yield step(64, 131072)
    yield step(64, 131072, uneven=True)
    yield step(64, 32768, heads=64)
    yield step(64, 32768, heads=128)
    yield step(64, 32768, heads=128, fp8=True)


def host_workloads():
    """None: the step is meant to be replayed as a graph, and each package times its own eager calls."""
    return []
