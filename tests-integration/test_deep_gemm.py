"""The index drop-ins against DeepGEMM and vLLM's operators, given the same arguments and each other's caches."""

from types import SimpleNamespace

import pytest
import torch

import nsa_index_cache
from nsa_index_cache.compat import deep_gemm, vllm
from testkit.buffers import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.peers]

CONTEXTS = [4099, 64, 1000, 131]
TOKENS, WIDTH = sum(CONTEXTS), 65  # of the page table


@pytest.fixture(autouse=True)
def _on_hopper(device):
    if torch.cuda.get_device_capability(device)[0] != 9:
        pytest.skip("DeepGEMM is compared on Hopper, where it takes float32 scales")


@pytest.fixture
def theirs(cuda_peers):
    return cuda_peers.vllm_operators()._C_cache_ops


@pytest.fixture
def batch(device):
    """Requests on shuffled pages, with keys of many sizes."""
    table = torch.randperm(len(CONTEXTS) * WIDTH, dtype=torch.int32, device=device).view(-1, WIDTH)
    slots = (table[:, :, None].long() * 64 + torch.arange(64, device=device)).flatten(1)
    keys = torch.randn(TOKENS, 128, device=device) * 2 ** (8 * torch.rand(TOKENS, 1, device=device) - 4)
    return SimpleNamespace(
        table=table,
        slots=torch.cat([row[:length] for row, length in zip(slots, CONTEXTS, strict=True)]),
        keys=keys.bfloat16(),
        totals=torch.tensor([0, *CONTEXTS], device=device).cumsum(0).int(),
    )


def written_by(writer, batch, scale_format="ue8m0"):
    cache = batch.table.new_zeros(batch.table.numel(), 64, 132, dtype=torch.uint8)
    writer.indexer_k_quant_and_cache(batch.keys, cache, batch.slots, 128, scale_format)
    return cache


def gathered_by(reader, cache, batch, rows=TOKENS):
    keys, scales = cache.new_full((rows, 128), 9).view(torch.float8_e4m3fn), cache.new_full((rows, 4), 9)
    reader.cp_gather_indexer_k_quant_cache(cache, keys, scales, batch.table, batch.totals)
    return keys, scales.view(torch.float32)[:, 0]


def random_queries(count, heads, device):
    q, scales = nsa_index_cache.quantize(torch.randn(count, heads, 128, device=device))
    return q, torch.randn(count, heads, device=device) * scales


def assert_same_logits(ours, expected, lengths):
    """Both multiply in the fp8 units, and differ only in the order of a float32 sum."""
    assert (ours.shape, ours.dtype, ours.stride(1)) == (expected.shape, expected.dtype, 1)
    assert ours.stride(0) % 256 == 0
    seen = torch.arange(ours.shape[1], device=ours.device) < lengths.view(-1, 1)
    ours, expected = ours.where(seen, 0), expected.where(seen, 0)
    assert ((ours - expected).abs() <= 1e-3 * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("scale_format", ["ue8m0", "float32"])
def test_both_write_the_same_cache(scale_format, batch, theirs):
    batch.slots[::7] = -1
    assert_same_bits(written_by(vllm, batch, scale_format), written_by(theirs, batch, scale_format))


@pytest.mark.parametrize("writer", ["vllm", "ours"])
def test_both_gather_alike_and_leave_spare_rows(writer, batch, theirs):
    cache = written_by(vllm if writer == "ours" else theirs, batch)
    for pair in zip(*(gathered_by(reader, cache, batch, TOKENS + 70) for reader in (vllm, theirs)), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("each", [1, 37, 64])
def test_prefill_logits(each, heads, batch, cuda_peers, device):
    kv, longest = gathered_by(vllm, written_by(vllm, batch), batch), max(CONTEXTS)
    starts = batch.totals[:-1].repeat_interleave(each)
    ends = (batch.totals[1:, None] + torch.arange(1 - each, 1, dtype=torch.int32, device=device)).flatten()
    (q, weights), lengths = random_queries(len(starts), heads, device), ends - starts
    given = kv, weights, starts, ends
    expected = cuda_peers.deep_gemm().fp8_fp4_mqa_logits((q, None), *given, longest)
    assert_same_logits(vllm.fp8_fp4_mqa_logits((q, None), *given, longest), expected, lengths)
    assert_same_logits(deep_gemm.fp8_mqa_logits(q, *given, False, longest), expected, lengths)

    # This release of DeepGEMM has no form with a column for each key, so move ours to its columns.
    by_key = deep_gemm.fp8_mqa_logits(q, *given)
    for row, start in zip(by_key, starts.tolist(), strict=True):
        row.copy_(row.roll(-start))
    assert_same_logits(by_key[:, :longest], expected, lengths)
    assert torch.equal((by_key == -torch.inf).sum(1), TOKENS - lengths.long())


@pytest.mark.parametrize("writer", ["vllm", "ours"])
@pytest.mark.parametrize(("next_n", "heads"), [(1, 64), (1, 32), (2, 64), (4, 64)])
def test_decode_logits(next_n, heads, writer, batch, theirs, cuda_peers, device):
    real, cache = cuda_peers.deep_gemm(), written_by(vllm if writer == "ours" else theirs, batch)[:, :, None]
    lengths = batch.totals.diff()[:, None] + torch.arange(1 - next_n, 1, dtype=torch.int32, device=device)
    q, weights = random_queries(lengths.numel(), heads, device)
    q, given = q.unflatten(0, lengths.shape), (cache, weights, lengths, batch.table)
    units = torch.cuda.get_device_properties(device).multi_processor_count // (2 if next_n == 4 else 1)
    schedule = real.get_paged_mqa_logits_metadata(lengths, 64, units)
    expected = real.fp8_fp4_paged_mqa_logits((q, None), *given, schedule, 4133)
    for module in (deep_gemm, vllm):
        ours = module.get_paged_mqa_logits_metadata(lengths, 64, units)
        assert (ours.shape, ours.dtype, ours.device) == (schedule.shape, schedule.dtype, schedule.device)
    assert_same_logits(vllm.fp8_fp4_paged_mqa_logits((q, None), *given, schedule, 4133), expected, lengths)
    assert_same_logits(deep_gemm.fp8_paged_mqa_logits(q, *given, schedule, 4133), expected, lengths)


def test_the_number_of_multiprocessors(cuda_peers):
    assert nsa_index_cache.compat.deep_gemm.get_num_sms() == cuda_peers.deep_gemm().get_num_sms()
