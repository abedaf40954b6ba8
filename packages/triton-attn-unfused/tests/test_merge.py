import math

import pytest
import torch

import triton_attn_unfused as attn
from testkit.sparse_attention import exact, half_nan, padded_slots


def test_shards_merge_into_the_whole(backend, place):
    """The second query is empty on all of them, and the last two on some."""
    q, cache = place(torch.randn(4, 3, 16)), place(half_nan(40, 1, 16, dtype=torch.float32))
    slots = place(padded_slots(4, 60, 40))
    shards = [attn.reference.sparse_attention(q, cache, cache, part) for part in slots.chunk(3, 1)]
    out, lse = attn.merge(*map(torch.stack, zip(*shards, strict=True)), backend=backend)
    assert (out[1].unique().tolist(), lse[1].unique().tolist()) == ([0], [-math.inf])
    torch.testing.assert_close([out.double(), lse.double()], exact(q, cache, cache, slots)[:2], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_an_empty_shards_output_is_ignored(empty, backend, device):
    outs = torch.tensor([math.nan, 1, 5], device=device).view(3, 1, 1, 1).expand(3, 1, 1, 600).half()
    lses = torch.tensor([empty, 3e4, 3e4], device=device).view(3, 1, 1)
    out, lse = attn.merge(outs, lses, backend=backend)
    assert (out.unique().tolist(), lse.item()) == ([3], pytest.approx(3e4 + math.log(2), abs=4e-3))


def test_no_shards(backend, device):
    out, lse = attn.merge(torch.ones(0, 1, 1, 4, device=device), torch.ones(0, 1, 1, device=device), backend=backend)
    assert (out.unique().tolist(), lse.item()) == ([0], -math.inf)
