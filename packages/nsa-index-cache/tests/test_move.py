import pytest
import torch

import nsa_index_cache
from testkit.buffers import assert_same_bits, random_bits


def moved_one_by_one(cache, pairs, page_size, head_dim):
    def bytes_of(slot):
        page, offset = divmod(slot, page_size)
        scale = page_size * head_dim + 4 * offset
        return page, [*range(offset * head_dim, (offset + 1) * head_dim), *range(scale, scale + 4)]

    result = cache.clone()
    for src, dst in pairs:
        if 0 <= min(src, dst) <= max(src, dst) < len(cache) * page_size:
            result[bytes_of(dst)] = cache[bytes_of(src)]
    return result


@pytest.mark.parametrize(("page_size", "head_dim"), [(64, 128), (4, 3), (1, 20)])
@pytest.mark.parametrize(
    ("pairs", "disjoint"),
    [([(0, 1), (1, 5), (5, 0), (3, 3)], False), ([(0, 5), (0, 2), (-1, 3), (999, 4), (1, 999)], True)],
    ids=["cycles", "disjoint"],
)
def test_keys_move_with_their_scales(pairs, disjoint, page_size, head_dim, backend, place):
    layers = random_bits((3, 6, page_size * (head_dim + 4)), torch.uint8)
    caches = [
        place(layers[0]),
        place(layers[1], "sliced", contiguous_rows=True),
        place(layers[2].view(6, page_size, 1, -1)),
    ]
    nsa_index_cache.move(caches, *place(torch.tensor(pairs)).T, head_dim=head_dim, disjoint=disjoint, backend=backend)
    for cache, before in zip(caches, layers, strict=True):
        assert_same_bits(cache.flatten(1), moved_one_by_one(before, pairs, page_size, head_dim))


@pytest.mark.large
def test_page_whose_offset_passes_2_to_the_32(device):
    cache, page = torch.empty(530_000, 8448, dtype=torch.uint8, device=device), random_bits((8448,), torch.uint8)
    cache[0], cache[-1] = page, 0
    slots = torch.arange(64, dtype=torch.int32, device=device)
    nsa_index_cache.move([cache], slots, slots + 64 * (len(cache) - 1), disjoint=True, backend="triton")
    assert_same_bits(cache[-1], page)


@pytest.mark.parametrize(
    ("other", "message"),
    [((2, 4, 132), r"caches\[1\] must have caches\[0\]'s pages"), ((4, 2, 128), r"caches\[1\] must have shape")],
)
def test_refusals(other, message, backend, device):
    cache, slots = random_bits((4, 2, 132), torch.uint8).to(device), torch.tensor([0], device=device)
    before = cache.clone()
    with pytest.raises(ValueError, match=message):
        nsa_index_cache.move([cache, cache.new_zeros(other)], slots, slots + 1, backend=backend)
    assert torch.equal(cache, before)
