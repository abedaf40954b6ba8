"""The code of docs/scaling-out.md, on two processes, gives the result of one that holds every page."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from testkit.readme import examples_in, run_python

DOC = Path(__file__).parents[1] / "docs" / "scaling-out.md"
RANK = """
from datetime import timedelta
dist.init_process_group("gloo", {store!r}, timedelta(seconds=120), world_size=2, rank={rank})
given = torch.load({path!r})
torch.save([attend_across_ranks(**given), attend_across_ranks(**given | {{"sinks": None}})], {path!r})
dist.destroy_process_group()
"""
PAGES, K = 16, 48


def shard(index_cache, latents, table, rank):
    """Every second page of each request, renumbered."""
    held = table[:, rank::2].flatten()
    own_table = torch.full_like(table, -1)
    own_table[:, rank::2] = torch.arange(len(held), device=table.device).view(len(table), -1)
    own_latents = latents.unflatten(0, (PAGES, 64))[held].flatten(0, 1)
    return {"index_cache": index_cache[held], "latents": own_latents, "page_table": own_table}


def test_a_context_split_over_two_ranks(tmp_path, device):
    with device:
        index_cache, latents = nsa_index_cache.allocate(PAGES, device=device), torch.randn(PAGES * 64, 1, 576).half()
        nsa_index_cache.quantize_store(index_cache, torch.arange(PAGES * 64), torch.randn(PAGES * 64, 128))
        table, q, sinks = torch.randperm(PAGES).view(4, -1), 2 * torch.randn(4, 2, 576).half(), torch.randn(2) + 4
        index_q, weights = nsa_index_cache.quantize(torch.randn(4, 16, 128))[0], torch.randn(4, 16)
        lengths = torch.tensor([256, 130, 30, 0])  # the third is all on one rank, and the last on none

    def run(rank):
        path, queries = str(tmp_path / f"{rank}.pt"), {"index_q": index_q, "weights": weights, "q": q}
        torch.save(
            shard(index_cache, latents, table, rank) | queries | {"lengths": lengths, "k": K, "sinks": sinks}, path
        )
        code = examples_in(DOC)[0] + RANK.format(store=(tmp_path / "store").as_uri(), rank=rank, path=path)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        process = run_python(
            code, GLOO_SOCKET_IFNAME=loopback, TRITON_INTERPRET=os.environ.get("TRITON_INTERPRET", "0")
        )
        assert process.returncode == 0, process.stderr
        return torch.load(path)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))

    scores = nsa_index_cache.scores(index_cache, table, index_q, weights, lengths)
    slots = sparse_pagetable.topk_slots(scores, K, table, page_size=64, lengths=lengths)
    expected = [
        triton_attn_unfused.sparse_attention(q, latents, latents[..., :512], slots, sinks=each)[0]
        for each in (sinks, None)
    ]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, expected, atol=2e-3, rtol=2e-3)
