import pytest
import torch

import kv_copy
from testkit.buffers import assert_same_bits, random_bits


def moved_one_by_one(cache, pairs):
    result = cache.clone()
    for src, dst in pairs:
        if 0 <= src < len(cache) and 0 <= dst < len(cache):
            result[dst] = cache[src]
    return result


@pytest.mark.parametrize(
    ("pairs", "disjoint"),
    [
        ([(0, 1), (1, 2), (2, 0), (4, 5), (5, 4), (3, 3)], False),
        ([(0, 1), (0, 2), (-1, 3), (6, 4), (5, -1), (5, 6)], True),
    ],
    ids=["cycles", "disjoint"],
)
def test_caches_of_any_rows_and_dtypes(pairs, disjoint, backend, place):
    kinds = [((2, 80), torch.bfloat16), ((656,), torch.uint8), ((0,), torch.int8), ((3,), torch.complex128)] * 2
    caches = [random_bits((6, *row), dtype) for row, dtype in [*kinds, ((4099,), torch.float32)]]
    placed = [place(cache.unflatten(0, (2, 3)), "sliced" if i % 3 else "contiguous") for i, cache in enumerate(caches)]
    kv_copy.move(placed, *place(torch.tensor(pairs)).T, paged=True, disjoint=disjoint, backend=backend)
    for cache, before in zip(placed, caches, strict=True):
        assert_same_bits(cache.flatten(0, 1), moved_one_by_one(before, pairs))


@pytest.mark.parametrize("count", [0, 1, 19, pytest.param(448, marks=pytest.mark.gpu)])
def test_each_layer_moves_its_own_rows(count, backend, place):
    before = random_bits((count, 4, 16), torch.float16)
    layers, pairs = place(before), [(0, 1), (1, 3)]
    kv_copy.move(layers.unbind(), *place(torch.tensor(pairs)).T, backend=backend)
    assert_same_bits(layers.transpose(0, 1), moved_one_by_one(before.transpose(0, 1), pairs))


def test_layers_that_share_a_cache_move_it_once(backend, place):
    cache = place(torch.arange(3.0)[:, None])
    for expected in ([2, 0, 1], [1, 2, 0]):
        kv_copy.move([cache, cache], place(torch.tensor([0, 1, 2])), place(torch.tensor([1, 2, 0])), backend=backend)
        assert cache.flatten().tolist() == expected


@pytest.mark.gpu
def test_a_shuffle_far_larger_than_the_gpu_runs_at_once(device):
    caches, dst = list(torch.randn(4, 70000, 256, device=device)), torch.randperm(70000, device=device)
    before = [cache.clone() for cache in caches]
    kv_copy.move(caches, torch.arange(70000, device=device), dst)
    assert all(torch.equal(cache[dst], rows) for cache, rows in zip(caches, before, strict=True))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("width", "disjoint"), [(4096, False), (4097, True)], ids=["scratch", "pieces"])
def test_more_than_2_gib_at_once(width, disjoint, device):
    """The scratch then passes 2^31 bytes, or an odd row's pieces of one byte pass 2^31 in number."""
    pairs = 2**19 + 100
    cache = torch.zeros(2, pairs, width, dtype=torch.int8, device=device)
    cache[0].random_(1, 127)
    kv_copy.move([cache], *torch.arange(2 * pairs, device=device).view(2, -1), paged=True, disjoint=disjoint)
    assert cache[0].all()
    assert torch.equal(*cache)


def test_refusals(backend, device):
    cache, slots = torch.arange(4.0, device=device)[:, None], torch.tensor([0, 1], device=device)
    for caches, dst, error, message in [
        (cache, slots + 2, TypeError, "caches must be a list of tensors, got Tensor"),
        ([cache] * 449, slots + 2, ValueError, "at most 448 tensors, got 449"),
        ([cache, cache[1:]], slots + 2, ValueError, r"caches\[1\] must have caches\[0\]'s slots, \[4\], got \[3\]"),
        ([cache], slots[1:], ValueError, r"dst_slots must have shape \[2\], got \[1\]"),
    ]:
        with pytest.raises(error, match=message):
            kv_copy.move(caches, slots, dst, backend=backend)
    assert cache.flatten().tolist() == [0, 1, 2, 3]
