"""A cache that SGLang's kernels write is read correctly by ours, and the reverse."""

from types import SimpleNamespace

import pytest
import torch

import kv_copy
import nsa_index_cache
from testkit.buffers import as_bytes, assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.peers]

POOL = SimpleNamespace(index_page_size=64, index_key_bytes_per_token=128)
TOKENS = 1000


@pytest.fixture(scope="module")
def sglang(peers):
    return peers.load


@pytest.fixture
def sequence(device):
    position, pages = torch.arange(TOKENS, device=device), torch.randperm(20, device=device)[:16].int()
    keys = torch.randn(TOKENS, 128, device=device) * 2 ** (8 * torch.rand(TOKENS, 1, device=device) - 4)
    return pages, (pages[position // 64] * 64 + position % 64).long(), keys.bfloat16()


def assert_within_rounding(values, original):
    """e4m3 keeps four significant bits, and its least step is 2^-9 where the largest value is 224 or more."""
    original = original.float()
    allowed = original.abs() * 0.07 + original.abs().amax(-1, keepdim=True) / 224 / 2**9
    assert ((values.float() - original).abs() <= allowed).all()


def test_we_read_an_index_cache_that_sglang_wrote(sglang, sequence, device):
    pages, slots, keys = sequence
    cache, quantized = (
        nsa_index_cache.allocate(20, device=device),
        sglang("act_quant_triton.py").act_quant(keys, 128, "ue8m0"),
    )
    sglang("dsa_index_k_cache.py").SetKAndS.triton(POOL, cache, slots, *quantized)
    for read, written in zip(nsa_index_cache.gather(cache, pages, TOKENS), quantized, strict=True):
        assert_same_bits(as_bytes(read), as_bytes(written))

    sglang("triton_store_cache.py").triton_fused_store_indexer(-keys, cache, slots, 64)
    values, scales = nsa_index_cache.gather(cache, pages, TOKENS)
    assert_within_rounding(values.float() * scales[:, None], -keys)


def test_sglang_reads_an_index_cache_that_we_wrote(sglang, sequence, device):
    pages, slots, keys = sequence
    cache, lengths = nsa_index_cache.allocate(20, device=device), torch.tensor([TOKENS], device=device)
    nsa_index_cache.quantize_store(cache, slots, keys, ue8m0=True)
    read = sglang("dsa_index_k_cache.py").GetKAndS.triton(POOL, cache, pages[None], lengths, TOKENS, TOKENS)
    for part, their_own in zip(read, sglang("act_quant_triton.py").act_quant(keys, 128, "ue8m0"), strict=True):
        assert_same_bits(as_bytes(part), as_bytes(their_own))


@pytest.mark.parametrize("writer", ["sglang", "ours"])
@pytest.mark.parametrize("ue8m0", [False, True])
def test_both_read_an_mla_cache_alike_whoever_wrote_it(writer, ue8m0, sglang, sequence, device):
    slots, rows = sequence[1] + 1, torch.randn(TOKENS, 576, device=device).bfloat16()  # SGLang skips slot 0
    cache, parts = torch.zeros(1281, 1, 656, dtype=torch.uint8, device=device), rows.split(512, 1)
    if writer == "ours":
        kv_copy.scatter_mla_fp8(cache, slots, *parts, ue8m0=ue8m0)
    else:
        quantized = sglang("dsa_quant_k_cache.py").quantize_k_cache_separate(*parts, scale_ue8m0=ue8m0)
        sglang("mla_buffer.py").set_mla_kv_buffer_triton(cache, slots, *quantized)
    theirs = sglang("dequant_k_cache.py").dequantize_k_cache_paged_dsa(cache.view(torch.float8_e4m3fn), slots)[:, 0]
    assert_same_bits(kv_copy.gather_mla_fp8(cache, slots), theirs)
    assert_within_rounding(theirs, rows)
    assert_same_bits(theirs[:, 512:], rows[:, 512:])


@pytest.mark.parametrize("name", ["v41", "v41_fp4"])
def test_split_v41_pages_are_those_of_sglangs_reference(name, sglang, device):
    """Its fp8 scales have the floor of the engines' 656-byte writers."""
    reference, slots = sglang("dsv41_kv_quant_reference.py"), torch.arange(1024, device=device)
    rows = (torch.randn(1024, 512, device=device) * 2 ** (20 * torch.rand(1024, 1, device=device) - 12)).bfloat16()
    theirs = getattr(reference, f"quantize_k_cache_{name}")(rows.view(16, 64, 512))
    ours, options = torch.zeros_like(theirs).view(16, 64, -1), {"paged": True, "format": f"{name}_split"}
    kv_copy.scatter_mla_fp8(ours, slots, rows, None, min_scale=1e-4, **options)
    assert_same_bits(ours.flatten(1), theirs)
    read = getattr(reference, f"dequantize_k_cache_{name}")(theirs, 64)
    assert_same_bits(kv_copy.gather_mla_fp8(ours, slots, **options), read.flatten(0, 1))
