"""The released bytes of a page. Caches that users have stored hold these, so they never change."""

import pytest
import torch

import nsa_index_cache

SCALES = [2.0, 0.75]


def page(first_values):
    """Of 64 tokens, of which the second and the last hold a key of 128: three values, and then zeros."""
    key = bytes.fromhex(first_values) + bytes(125)
    scales = bytes(4) + bytes.fromhex("00000040") + bytes(61 * 4) + bytes.fromhex("0000403f")
    return bytes(128) + key + bytes(61 * 128) + key + scales


@pytest.fixture(
    params=[(torch.float8_e4m3fn, [448, -224, 1], "7e f6 38"), (torch.float8_e4m3fnuz, [224, -112, 1], "7e f6 40")],
    ids=["e4m3fn", "e4m3fnuz"],
)
def released(request, device):
    """The keys' dtype, the two keys, and their page."""
    dtype, values, first_values = request.param
    keys = torch.tensor(SCALES)[:, None] * torch.tensor(values + [0] * 125)
    return dtype, keys.to(device), page(first_values)


def test_a_page_is_written_as_released(released, backend, device):
    (dtype, keys, stored), slots = released, torch.tensor([65, 127], device=device)
    fused, apart = (nsa_index_cache.allocate(2, device=device) for _ in range(2))
    nsa_index_cache.quantize_store(fused, slots, keys, dtype=dtype, backend=backend)
    nsa_index_cache.store(apart, slots, *nsa_index_cache.quantize(keys, dtype=dtype, backend=backend), backend=backend)
    assert bytes(fused.flatten().tolist()) == bytes(apart.flatten().tolist()) == bytes(8448) + stored


def test_a_released_page_is_read(released, backend, device):
    dtype, keys, stored = released
    cache, table = torch.tensor([list(stored)], dtype=torch.uint8, device=device), torch.tensor([0], device=device)
    values, scales = nsa_index_cache.gather(cache, table, 64, dtype=dtype, backend=backend)
    assert torch.equal((values.float() * scales[:, None])[[1, 63]], keys)
    q, weights = torch.eye(128, device=device)[None, 2:3].to(dtype), torch.ones(1, 1, device=device)
    scores = nsa_index_cache.scores(cache, table[None], q, weights, table + 64, backend=backend)
    assert scores[0, [1, 63]].tolist() == SCALES
