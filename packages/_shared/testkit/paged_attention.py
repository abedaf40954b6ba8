"""Batches for tests of paged attention, and its results in float64, request by request."""

import math

import torch

import triton_attn_unfused as attn
from testkit.sparse_attention import TOLERANCE


def page_table(lengths, page_size):
    """Scattered pages, then -1. Return it, and each slot of a cache with one page to spare that is in use."""
    needed = torch.arange(0, max(lengths) + page_size, page_size) < torch.tensor(lengths)[:, None]
    table = torch.full(needed.shape, -1).masked_scatter(needed, torch.randperm(int(needed.sum())) + 1)
    slots = (table[:, :, None] * page_size + torch.arange(page_size)).flatten(1)
    used = torch.zeros((int(needed.sum()) + 1) * page_size, dtype=torch.bool)
    used[slots[torch.arange(slots.shape[1]) < torch.tensor(lengths)[:, None]]] = True
    return table.int(), used.view(-1, page_size)


def paged_batch(batch, heads=2, kv_heads=1, dim=16, v_dim=None, page_size=16, dtype=torch.float16):
    """The arguments for requests given as `(queries, context length)`. Every unused slot holds NaN."""
    q_lens, lengths = zip(*batch, strict=True)
    table, used = page_table(lengths, page_size)
    k_cache, v_cache = (torch.randn(*used.shape, kv_heads, width).to(dtype) for width in (dim, v_dim or dim))
    k_cache[~used] = v_cache[~used] = math.nan
    return {
        "q": 2 * torch.randn(sum(q_lens), heads, dim).to(dtype),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": table,
        "context_lens": torch.tensor(lengths).int(),
        "cu_seqlens": None if set(q_lens) == {1} else torch.tensor([0, *q_lens]).cumsum(0).int(),
    }


def exact_attention(
    q, k, v, real, offset, causal=True, scale=None, window=None, alibi=None, softcap=None, sinks=None, lookahead=0
):
    """For one request, whose first query is at `offset`: the output, the log-sum-exp and each key's mass."""
    k, v = (
        each.double().masked_fill(~real[:, None, None], 0).repeat_interleave(q.shape[1] // each.shape[1], 1)
        for each in (k, v)
    )
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    distance = torch.arange(offset, offset + len(q), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    logits = logits if alibi is None else logits - alibi.double()[:, None, None] * distance.abs()
    if causal:
        real = real & (distance + lookahead >= 0) & (distance + lookahead < (window or math.inf))
    logits = logits.masked_fill(~real, -math.inf)
    lse = logits.logsumexp(2) if sinks is None else logits.logsumexp(2).logaddexp(sinks.double()[:, None])
    probs = (logits - lse[..., None]).exp().masked_fill(~real, 0)
    return torch.einsum("hqk,khd->qhd", probs, v), lse.T, probs.sum(1)


def exact(q, k_cache, v_cache, page_table, context_lens, cu_seqlens=None, **options):
    totals, results = range(len(q) + 1) if cu_seqlens is None else cu_seqlens.tolist(), []
    for request, (row, length) in enumerate(zip(page_table, context_lens.tolist(), strict=False)):
        queries, is_page = q[totals[request] : totals[request + 1]], (row >= 0) & (row < len(k_cache))
        real = is_page.repeat_interleave(k_cache.shape[1])
        real &= torch.arange(len(real), device=q.device) < length
        k, v = (cache[row * is_page].flatten(0, 1) for cache in (k_cache, v_cache))
        results.append(exact_attention(queries, k, v, real, length - len(queries), **options))
    outs, lses, masses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses), torch.stack(masses)


def assert_attends(arguments, backend="auto", stored=None, with_mass=True, **options):
    """`stored` replaces the caches by quantised ones that mean the same, with the options that describe them."""
    expected_out, expected_lse, expected_mass = exact(**arguments, **options)
    given, tolerance = arguments | options | (stored or {}) | {"backend": backend}, TOLERANCE[arguments["q"].dtype]
    out, lse = attn.paged_attention(**given)
    assert (out.dtype, lse.dtype) == (arguments["q"].dtype, torch.float32)
    # Hopper sums fp8 products with fewer bits, and applies a row's scales without rounding it to bfloat16.
    torch.testing.assert_close(out.double(), expected_out, atol=tolerance * (2 if stored else 1), rtol=tolerance)
    torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance if stored else 1e-4, rtol=1e-5)
    if with_mass:
        mass = attn.paged_key_mass(**{name: each for name, each in given.items() if not name.startswith("v_")})
        torch.testing.assert_close(mass.double(), expected_mass, atol=1e-5, rtol=1e-4)
        assert not mass[expected_mass == 0].any()
