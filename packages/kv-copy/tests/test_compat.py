import itertools

import pytest
import torch

from kv_copy import compat
from testkit.buffers import assert_same_bits

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_colossalai_casts_among_floats(source, target, place):
    src, expected = torch.randn(2, 3, 80).to(source), torch.zeros(5, 3, 80, dtype=target)
    cache = place(expected)
    compat.copy_kv_cache_to_dest(k_ptr=place(src), dest_index_ptr=place(torch.tensor([4, 1])), out=cache)
    expected[[4, 1]] = src.to(target)
    assert_same_bits(cache, expected)


def test_other_casts_are_refused(device):
    cache, slots = torch.zeros(2, 1, 4, dtype=torch.float16, device=device), torch.tensor([0], device=device)
    with pytest.raises(TypeError, match=r"k_ptr must be .* got torch\.int8"):
        compat.copy_kv_cache_to_dest(cache.to(torch.int8), slots, cache)
    with pytest.raises(TypeError, match=r"K must be .* got torch\.float32"):
        compat.destindex_copy_kv(cache.float(), slots, cache)


def test_lightllm(place):
    cache = place(torch.zeros(3, 2, 4))
    compat.destindex_copy_kv(K=place(torch.ones(2, 2, 4)), DestLoc=place(torch.tensor([2, -1])), Out=cache)
    assert cache.sum((1, 2)).tolist() == [0, 0, 8]


@pytest.mark.parametrize("function", [compat.copy_kv_cache_to_dest, compat.destindex_copy_kv])
def test_traces(function, device, trace):
    cache = torch.zeros(3, 2, 4, device=device)
    trace(function)(torch.ones(1, 2, 4, device=device), torch.tensor([1], device=device), cache)
    assert cache.sum((1, 2)).tolist() == [0, 8, 0]
