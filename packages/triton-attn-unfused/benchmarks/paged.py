"""Paged attention in bfloat16, with a batch as each request's queries and context length."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

import triton_attn_unfused as attn
from benchkit import cuda_peers, peers
from benchkit.workload import SWEEP_SIZES, HostWorkload, Workload, uneven_lengths, within
from triton_attn_unfused.compat import flash_attn, flash_mla

FP8 = torch.float8_e4m3fn
GROUPED, MLA, V32 = "32 heads on 8", "MLA", '"v32" MLA'
randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def uneven(requests=64, queries=1):
    return [(queries, length) for length in uneven_lengths(requests, 32768).tolist()]


def caches(kind, fp8, pages, page_size):
    """Keys, and values unless they lie in the keys. fp8 ones have a scale of 1."""
    if kind == GROUPED:
        return [randn(pages, page_size, 8, 128).to(FP8 if fp8 else torch.bfloat16) for _ in range(2)]
    rows = randn(pages, page_size, 1, 576)
    if kind == V32:
        parts = rows[..., :512].to(FP8), torch.ones(pages, page_size, 1, 4, device="cuda"), rows[..., 512:]
        return torch.cat([part.view(torch.uint8) for part in parts], 3), None
    return rows.to(FP8) if fp8 else rows, None


def paged_inputs(batch, kind, heads, page_size, fp8):
    """Each request's pages are scattered over the cache."""
    q_lens, lengths = torch.tensor(batch, device="cuda").T
    needed = torch.arange(0, int(lengths.max()), page_size, device="cuda") < lengths[:, None]
    pages = int(needed.sum())
    table = torch.zeros_like(needed, dtype=torch.int32).masked_scatter(needed, torch.randperm(pages).to("cuda").int())
    k_cache, v_cache = caches(kind, fp8, pages, page_size)
    return SimpleNamespace(
        q=randn(int(q_lens.sum()), heads, 128 if kind == GROUPED else 576),
        k_cache=k_cache,
        v_cache=v_cache,
        table=table,
        lengths=lengths.int(),
        cu_seqlens=torch.nn.functional.pad(q_lens.cumsum(0), (1, 0)).int(),
        scales=torch.ones(1, device="cuda") if fp8 else None,
        longest=(int(q_lens.max()), int(lengths.max())),
    )


def ours(a, backend, **options):
    options |= {"cu_seqlens": None if a.longest[0] == 1 else a.cu_seqlens, "k_scale": a.scales, "v_scale": a.scales}
    latents = a.k_cache if a.k_cache.dtype == torch.uint8 else a.k_cache[..., :512]
    v_cache = latents if a.v_cache is None else a.v_cache
    return attn.paged_attention(a.q, a.k_cache, v_cache, a.table, a.lengths, **options, backend=backend)


def vllm_triton(a):
    return peers.vllm_paged_attention(a.q, a.k_cache, a.v_cache, a.table, a.lengths, a.cu_seqlens, a.longest, a.scales)


def rivals_for(batch, kind, page_size, fp8):
    """For an fp8 cache, FlashAttention and FlashMLA need fp8 queries too."""
    if kind == GROUPED:
        attend = cuda_peers.paged_attention()
        cuda = {
            "FlashAttention 3": lambda a: attend(a.q, a.k_cache, a.v_cache, a.table, a.lengths, a.cu_seqlens, a.longest)
        }
        return {"vLLM Triton": vllm_triton} | ({} if fp8 else cuda)
    if kind == MLA and page_size == cuda_peers.PAGE_SIZE and not fp8:
        decode = cuda_peers.dense_mla()
        return {"FlashMLA": lambda a: decode(a.q.unflatten(0, (len(batch), -1)), a.k_cache, a.table, a.lengths)}
    return {}


def paged(title, batch, kind=GROUPED, page_size=16, fp8=False, heads=None, **settings):
    row_bytes = {GROUPED: 4096, MLA: 1152, V32: 656}[kind] // (1 + fp8)
    name = f"`paged_attention`, {title}, {kind}" + f" with {heads} heads" * bool(heads) + f", pages of {page_size}"
    return Workload(
        name + ", fp8" * fp8,
        partial(paged_inputs, batch, kind, heads or 32, page_size, fp8),
        ours,
        rivals_for(batch, kind, page_size, fp8),
        moved_bytes=row_bytes * sum(length for _, length in batch),
        **{"data_movement": False, "agree": within(2e-2), "calls_per_graph": 4} | settings,
    )


def decode(kind, page_size, fp8=False):
    settings = {"data_movement": True, "copy_limit": 1.15, "keeps_up": False, "operation": "`paged_attention`, decode"}
    return paged("decode of 64", uneven(), kind, page_size, fp8, None if kind == GROUPED else 16, **settings)


def prefill(title, batch, page_size=16, fp8=False):
    settings = {"speedups": {"vLLM Triton": 1.0}, "operation": "`paged_attention`, prefill and mixed"}
    return paged(title, batch, page_size=page_size, fp8=fp8, **settings)


def key_mass(title, batch):
    def mass(a, backend):
        cu_seqlens = None if a.longest[0] == 1 else a.cu_seqlens
        return attn.paged_key_mass(a.q, a.k_cache, a.table, a.lengths, cu_seqlens=cu_seqlens, backend=backend)

    return Workload(
        f"`paged_key_mass`, {title}, {GROUPED}, pages of 16",
        partial(paged_inputs, batch, GROUPED, 32, 16, False),
        mass,
        {},
        moved_bytes=2048 * sum(length for _, length in batch),
        data_movement=False,
        agree=within(1e-3),
        calls_per_graph=2,
    )


def drop_in(name, call, native):
    """On the inputs of a native workload."""
    return replace(
        native,
        name=native.name.replace("`paged_attention`", f"`{name}`"),
        ours=lambda a, backend: ours(a, backend)[0] if backend == "torch" else call(a),
        native=partial(ours, backend="triton"),
    )


def varlen(a):
    totals = a.cu_seqlens  # each request is a whole prompt
    return flash_attn.flash_attn_varlen_func(
        a.q, a.k_cache, a.v_cache, totals, totals, *a.longest, causal=True, block_table=a.table
    )


def dense_mla(a):
    return flash_mla.flash_mla_with_kvcache(a.q[:, None], a.k_cache, a.table, a.lengths, 512, None)[0][:, 0]


def workloads():
    for page_size in (16, 64):
        yield from (decode(kind, page_size, fp8) for kind in (GROUPED, MLA) for fp8 in (False, True))
        yield decode(V32, page_size)
    others = {"operation": "`paged_attention`, decode"}
    yield paged("decode of 1 x 32,768", [(1, 32768)], **others)
    yield paged("decode of 8 x 1,024", [(1, 1024)] * 8, **others)
    yield paged("decode of 64", uneven(), MLA, 64, heads=128, **others)
    yield prefill("4 drafts of 64", uneven(queries=4))
    mixed = [*uneven(48), (2048, 2048), (512, 8192)]
    for settings in ({}, {"page_size": 64}, {"fp8": True}, {"page_size": 64, "fp8": True}):
        yield prefill("4 prompts of 2,048", [(2048, 2048)] * 4, **settings)
        yield prefill("mixed", mixed, **settings)
    yield prefill("a chunk of 2,048 in 16,384", [(2048, 16384)])
    yield prefill("a chunk of 32 in 32,768", [(32, 32768)])
    yield prefill("32 prompts of 128", [(128, 128)] * 32)
    invariant = paged("batch-invariant decode of 64", uneven(), **others)
    yield replace(invariant, ours=partial(ours, batch_invariant=True), peers={})
    yield key_mass("decode of 64", uneven())
    yield key_mass("a chunk of 2,048 in 16,384", [(2048, 16384)])
    yield drop_in("flash_attn_varlen_func", varlen, paged("4 prompts of 2,048", [(2048, 2048)] * 4, page_size=64))
    yield drop_in("flash_mla_with_kvcache", dense_mla, paged("decode of 64", uneven(), MLA, 64, heads=16))


def host_workloads():
    """A size is the number of queries."""
    a = paged_inputs([(1, 16)] * SWEEP_SIZES, GROUPED, 32, 16, False)
    table, out = a.table.expand(-1, 64), torch.empty_like(a.q)

    def decoding(n):
        return partial(attn.paged_attention, a.q[:n], a.k_cache, a.v_cache, table[:n], a.lengths[:n], out=out[:n])

    def mixed(n):
        return partial(decoding(n), cu_seqlens=a.cu_seqlens[: n + 1])

    def kvcache(n):
        given = {"cache_seqlens": a.lengths[:n], "block_table": table[:n]}
        return partial(flash_attn.flash_attn_with_kvcache, a.q[:n, None], a.k_cache, a.v_cache, **given)

    yield HostWorkload("`paged_attention`, decode", decoding, limit=None)
    yield HostWorkload("`flash_attn_with_kvcache`", kvcache, limit=None)
    yield HostWorkload("`paged_attention`, with `cu_seqlens`", mixed, limit=None)
    yield HostWorkload(
        "`paged_key_mass`, decode",
        lambda n: partial(attn.paged_key_mass, a.q[:n], a.k_cache, a.table[:n], a.lengths[:n]),
        limit=None,
    )
