"""vLLM's kernels and ours write the same MLA caches, and read them alike."""

import pytest
import torch

import kv_copy
from testkit.buffers import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.peers]


@pytest.fixture
def sequence(device):
    """Its page table, its slots, and rows from zeros through tiny to large."""
    table = torch.randperm(20, device=device)[None, :16].int()
    slots = (table.T * 64 + torch.arange(64, device=device)).flatten()
    rows = torch.randn(1024, 576, device=device) * 2 ** (30 * torch.rand(1024, 1, device=device) - 22)
    rows[::50] = 0
    return table, slots, rows.bfloat16()


@pytest.mark.parametrize(("width", "rope_dim"), [(656, 64), (656, 0), (528, 0)])
def test_v32_rows(width, rope_dim, cuda_peers, sequence, device):
    (table, slots, rows), one = sequence, torch.ones((), device=device)
    ours, theirs = torch.full((2, 20, 64, width), 9, dtype=torch.uint8, device=device)
    parts = rows[:, :512], rows[:, 512 : 512 + rope_dim]
    kv_copy.compat.vllm.concat_and_cache_mla(*parts, ours, slots, "fp8_ds_mla", one)
    cuda_peers.cache_operator("concat_and_cache_mla")(*parts, theirs, slots, "fp8_ds_mla", one)
    assert_same_bits(ours, theirs)
    if width == 656:
        read, starts = torch.empty_like(rows), table.new_zeros(1)
        cuda_peers.cache_operator("cp_gather_and_upconvert_fp8_kv_cache")(ours, read, table, starts, 1, *[None] * 4)
        assert_same_bits(kv_copy.gather_mla_fp8(theirs, slots, paged=True), read)


@pytest.mark.parametrize(("format", "width"), [("v4", 584), ("v41", 528), ("v41_fp4", 288)])
def test_v4_rows(format, width, peers, sequence, device):
    (table, slots, rows), options = sequence, {"paged": True, "format": format}
    padded = torch.zeros(2, 20, 64 * width + 576, dtype=torch.uint8, device=device)
    (ours, theirs), rows = padded[..., : 64 * width].unflatten(2, (64, width)), rows[:, :512].contiguous()
    kv_copy.scatter_mla_fp8(ours, slots, rows, None, **options)
    if format != "v41_fp4":  # whose writer needs Blackwell
        peers.vllm_v4_write(theirs, slots, rows)
        assert_same_bits(ours, theirs)
    read = peers.vllm_v4_read(ours, table, table.new_tensor([1024]))[0]
    assert_same_bits(kv_copy.gather_mla_fp8(ours, slots, **options), read)
