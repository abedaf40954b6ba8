"""The drop-ins and FlashMLA itself, given the same arguments, on caches that kv-copy wrote."""

import pytest
import torch

import kv_copy
from triton_attn_unfused.compat import flash_mla

pytestmark = [pytest.mark.gpu, pytest.mark.peers]

SLOTS = 4096


@pytest.fixture(autouse=True)
def _on_gpu(device):
    with device:
        yield


def indices(*shape):
    """With padding anywhere, and a first query that has nothing else."""
    slots = torch.randint(SLOTS, shape).where(torch.rand(shape) < 0.8, -1).int()
    slots[0] = -1
    return slots


def sinks(heads):
    return torch.cat([torch.tensor([torch.inf, -torch.inf]), torch.randn(heads - 2) + 4])


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], atol=8e-3, rtol=2e-2)
    torch.testing.assert_close(ours[1:], theirs[1:], atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("heads", "dim"), [(16, 576), (64, 576), (128, 512)])
@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("queries", [9, 300])
def test_prefill(queries, heads, dim, with_options, cuda_peers):
    q, kv = torch.randn(queries, heads, dim).bfloat16(), torch.randn(SLOTS, 1, dim).bfloat16()
    slots = indices(queries, 1, 512)
    slots[1, 0, :9] = SLOTS
    options = {"attn_sink": sinks(heads), "topk_length": torch.randint(513, (queries,)).int()} if with_options else {}
    results = [each.flash_mla_sparse_fwd(q, kv, slots, 0.05, **options) for each in (flash_mla, cuda_peers.flash_mla())]
    assert_alike(*map(tuple, results))


def padded_pages(format, width, dim, page_size):
    """Each page is padded to a multiple of 576 bytes, as the engines pad them."""
    pages = torch.zeros(SLOTS // page_size, -(-page_size * width // 576) * 576, dtype=torch.uint8)
    cache = pages[:, : page_size * width].unflatten(1, (page_size, 1, width))
    rows = torch.randn(SLOTS, dim)
    kv_copy.scatter_mla_fp8(cache, torch.arange(SLOTS), rows, None, paged=True, format=format, ue8m0=True)
    return cache


@pytest.mark.parametrize(("batch", "seq", "heads"), [(3, 1, 64), (70, 2, 64), (5, 3, 128)])
@pytest.mark.parametrize(
    ("format", "width", "dim", "extra_page_size"), [("v32", 656, 576, None), ("v4", 584, 512, 64), ("v4", 584, 512, 2)]
)
def test_decode(format, width, dim, extra_page_size, batch, seq, heads, cuda_peers):
    q, cache = torch.randn(batch, seq, heads, dim).bfloat16(), padded_pages(format, width, dim, 64)
    options = {"is_fp8_kvcache": True, "indices": indices(batch, seq, 128), "attn_sink": sinks(heads)}
    if extra_page_size:
        options["extra_k_cache"] = padded_pages(format, width, dim, extra_page_size)
        options["extra_indices_in_kvcache"] = indices(batch, seq, 512)
        options["topk_length"], options["extra_topk_length"] = (torch.randint(k, (batch,)).int() for k in (129, 513))
    results = [
        each.flash_mla_with_kvcache(q, cache, None, None, 512, *each.get_mla_metadata(), **options)
        for each in (flash_mla, cuda_peers.flash_mla())
    ]
    assert_alike(*map(tuple, results))


@pytest.mark.parametrize(("seq", "heads", "causal"), [(1, 16, False), (2, 128, True)])
def test_dense_decode(seq, heads, causal, cuda_peers):
    """The first request is empty."""
    q, cache = torch.randn(4, seq, heads, 576).bfloat16(), torch.randn(64, 64, 1, 576).bfloat16()
    given = q, cache, torch.randperm(64).view(4, 16).int(), torch.tensor([0, 2, 1000, 333]).int(), 512
    found, expected = (
        module.flash_mla_with_kvcache(*given, *module.get_mla_metadata(), causal=causal)
        for module in (flash_mla, cuda_peers.flash_mla())
    )
    torch.testing.assert_close(found[0], expected[0], atol=2e-2, rtol=2e-2)
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=1e-4)
