from types import SimpleNamespace

import pytest
import torch

import nsa_index_cache
from nsa_index_cache.compat import GetK, GetKAndS, GetS, SetK, SetKAndS, SetS
from testkit.buffers import assert_same_bits, random_bits

POOL = SimpleNamespace(page_size=64, index_head_dim=128)
NEWER_POOL = SimpleNamespace(page_size=1, index_page_size=64, index_key_bytes_per_token=128)


@pytest.fixture
def buf(place):
    return place(random_bits((3, 8448), torch.uint8))


def pages_of(buf, pages, seq_len):
    return buf[pages, :8192].reshape(-1, 128)[:seq_len], buf[pages, 8192:].reshape(-1, 4)[:seq_len]


@pytest.mark.parametrize("method", ["execute", "triton", "slow", "torch_fast"])
@pytest.mark.parametrize("seq_len", [0, 1, 70])
def test_get(method, seq_len, buf, place):
    keys, scales = pages_of(buf, [2, 0], seq_len)
    pages = place(torch.tensor([2, 0, 1]))
    assert_same_bits(getattr(GetK, method)(POOL, buf, seq_len, pages), keys)
    assert_same_bits(getattr(GetS, method)(pool=POOL, buf=buf, seq_len=seq_len, page_indices=pages), scales)


@pytest.mark.parametrize("method", [GetKAndS.execute, GetKAndS.triton], ids=["execute", "triton"])
def test_get_both_for_a_sequence_or_a_batch(method, buf, place):
    table, lengths = place(torch.tensor([[2, 0], [1, -1]])), place(torch.tensor([70, 5]))
    first, second = pages_of(buf, [2, 0], 70), pages_of(buf, [1], 5)
    alone = method(pool=POOL, buf=buf, seq_len=70, page_indices=table[0])
    batch = method(NEWER_POOL, buf, table, lengths, 75, 70)
    named = method(NEWER_POOL, buf, page_indices=table, seq_len_tensor=lengths, seq_len_sum=75, max_seq_len=70)
    assert all(map(torch.equal, named, batch))
    for part in range(2):
        assert_same_bits(alone[part], first[part])
        assert_same_bits(batch[part], torch.cat([first[part], second[part]]))


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize(
    ("both", "apart"), [("execute", "execute"), ("triton", "slow"), ("vanilla", "torch_fast")], ids=str
)
def test_set(both, apart, as_bytes, place):
    key_bytes, scale_bytes = place(random_bits((3, 128), torch.uint8)), place(random_bits((3, 4), torch.uint8))
    keys = key_bytes if as_bytes else key_bytes.view(torch.float8_e4m3fn)
    scales = scale_bytes if as_bytes else scale_bytes.view(torch.float32)
    together, separately = (place(nsa_index_cache.allocate(2)) for _ in range(2))
    loc = place(torch.tensor([64, 65, 66]))
    getattr(SetKAndS, both)(pool=NEWER_POOL, buf=together, loc=loc, index_k=keys, index_k_scale=scales)
    getattr(SetK, apart)(POOL, separately, loc, index_k=keys)
    getattr(SetS, apart)(POOL, separately, loc, index_k_scale=scales)
    assert_same_bits(separately, together)
    for stored, expected in zip(pages_of(together, [1], 3), (key_bytes, scale_bytes), strict=True):
        assert_same_bits(stored, expected)


def test_a_pool_that_does_not_describe_the_buffer_is_refused(buf, place):
    pages = place(torch.tensor([0]))
    with pytest.raises(ValueError, match=r"buf must have shape \[pages, 2112\] to match pool"):
        GetK.execute(SimpleNamespace(page_size=16, index_head_dim=128), buf, 1, pages)
    with pytest.raises(TypeError, match="pool must have page_size and index_head_dim"):
        GetK.execute(object(), buf, 1, pages)


def test_refusals_use_sglangs_names(buf, place):
    with pytest.raises(TypeError, match="index_k must be a torch"):
        SetK.execute(POOL, buf, place(torch.tensor([0])), None)
    with pytest.raises(TypeError, match="loc must be"):
        SetS.execute(POOL, buf, place(torch.ones(1)), place(torch.ones(1)))


def test_traces(device, trace):
    def round_trip(buf, loc, keys, scales, lengths):
        SetKAndS.execute(POOL, buf, loc, keys, scales)
        return *GetKAndS.execute(POOL, buf, loc[None], lengths, 2, 2), GetK.execute(POOL, buf, 2, loc)

    keys, scales = (random_bits((2, width), torch.uint8).to(device) for width in (128, 4))
    buf, loc = nsa_index_cache.allocate(2, device=device), torch.arange(2, device=device)
    results = trace(round_trip)(buf, loc, keys, scales, torch.tensor([2], device=device))
    for result, expected in zip(results, (keys, scales, keys), strict=True):
        assert_same_bits(result, expected)
