import pytest
import torch

import kv_copy
from testkit.buffers import assert_same_bits, random_bits
from testkit.examples import hostile_indices, random_slots

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


def scattered_one_by_one(cache, slots, src):
    cache = cache.clone()
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < len(cache):
            cache[slot] = src[token]
    return cache


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_in_and_out_bit_for_bit(dtype, backend, place):
    cache, src, slots = random_bits((12, 2, 6), dtype), random_bits((5, 2, 6), dtype), torch.tensor([3, 11, 0, 7, 8])
    placed = place(cache, "sliced")
    kv_copy.scatter(placed, place(slots), place(src, "stepped"), backend=backend)
    assert_same_bits(placed, scattered_one_by_one(cache, slots, src))
    assert_same_bits(kv_copy.gather(placed, place(slots), backend=backend), src)


@pytest.mark.parametrize("row", [(0,), (0, 4), (1,), (7,), (2, 80), (3, 96), (1, 576), (8, 128), (4099,)], ids=str)
@pytest.mark.parametrize("page_size", [None, 3], ids=["flat", "paged"])
def test_any_row_shape(row, page_size, backend, place):
    cache, src = random_bits((24, *row), torch.bfloat16), random_bits((13, *row), torch.bfloat16)
    slots, paged = random_slots(13, 24), page_size is not None
    placed = place(cache.unflatten(0, (8, page_size)) if paged else cache)
    kv_copy.scatter(placed, place(slots), place(src), paged=paged, backend=backend)
    assert_same_bits(placed.flatten(0, int(paged)), scattered_one_by_one(cache, slots, src))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_slots_are_skipped(dtype, backend, place):
    src = place(torch.tensor([[1.0], [2.0]]))
    for padding in hostile_indices(4, dtype):
        cache = place(torch.zeros(4, 1))
        kv_copy.scatter(cache, place(torch.tensor([2, padding], dtype=dtype)), src, backend=backend)
        assert cache.flatten().tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(("skip_slot", "rows"), [(0, [0, 0, 1, 0]), (2, [2, 0, 0, 0]), (2**32, [2, 0, 1, 0])])
def test_skip_slot(skip_slot, rows, backend, place):
    cache = place(torch.zeros(4, 1))
    src = torch.tensor([[1.0], [torch.nan if skip_slot == 0 else 2.0]])
    kv_copy.scatter(cache, place(torch.tensor([2, 0])), place(src), skip_slot=skip_slot, backend=backend)
    assert cache.flatten().tolist() == rows


def test_a_repeated_slot_changes_nothing_else(backend, place):
    cache = place(torch.zeros(4, 8))
    kv_copy.scatter(cache, place(torch.tensor([1, 3, 1])), place(torch.ones(3, 8)), backend=backend)
    assert cache.sum(1).tolist() == [0, 8, 0, 8]


def test_head_major_caches_that_share_a_buffer(backend, place):
    buffer = place(torch.zeros(3, 2, 2, 4, 16))  # pages, K or V, heads, page_size, dim
    k_cache, v_cache = buffer.transpose(2, 3).unbind(1)
    k, v = torch.randn(2, 2, 2, 16).unbind(1)
    kv_copy.scatter_kv(k_cache, v_cache, place(torch.tensor([6, 11])), place(k), place(v), paged=True, backend=backend)
    expected = torch.zeros(buffer.shape)
    expected[1, 0, :, 2], expected[2, 0, :, 3], expected[1, 1, :, 2], expected[2, 1, :, 3] = *k, *v
    assert_same_bits(buffer, expected)


@pytest.mark.large
def test_slot_whose_offset_passes_int32(backend, device):
    cache = torch.empty(2097153, 8, 128, dtype=torch.int8, device=device)
    cache[[0, -2, -1]] = 0
    slots, src = torch.tensor([2097152], dtype=torch.int32, device=device), random_bits((1, 8, 128), torch.int8)
    kv_copy.scatter(cache, slots, src.to(device), backend=backend)
    assert_same_bits(cache[-1:], src)
    assert not cache[[0, -2]].any()
    assert_same_bits(kv_copy.gather(cache, slots, backend=backend), src)


def test_more_than_65535_tokens(backend, device):
    src, slots = torch.arange(70000, device=device).view(-1, 1), torch.randperm(70000, device=device)
    cache = torch.zeros_like(src)
    kv_copy.scatter(cache, slots, src, backend=backend)
    assert torch.equal(cache[slots], src)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": (1, 8)}, ValueError, "v must have a row for each of the 2 slots, got 1"),
        ({"v": (2, 9)}, ValueError, r"v must have shape \[tokens, 8\], got \[2, 9\]"),
        ({"v_cache": (5, 8)}, ValueError, "v_cache must have k_cache's slots"),
        ({"k_cache": (2, 2, 1, 8)}, ValueError, "a paged cache with paged=True"),
    ],
)
def test_bad_shapes_write_to_neither_cache(change, error, message, backend, device):
    shapes = {"k_cache": (4, 8), "v_cache": (4, 8), "k": (2, 8), "v": (2, 8)} | change
    tensors = {name: torch.full(shape, float("cache" not in name), device=device) for name, shape in shapes.items()}
    with pytest.raises(error, match=message):
        kv_copy.scatter_kv(**tensors, slots=torch.tensor([0, 1], device=device), backend=backend)
    assert not tensors["k_cache"].any()
    assert not tensors["v_cache"].any()


@pytest.mark.parametrize("part", [lambda z: z, torch.imag], ids=["conjugated", "negated"])
def test_a_lazy_view_is_refused_after_a_plain_one(part, backend, device):
    cache, src = torch.zeros(2, 1, 2, dtype=torch.complex64, device=device)
    slots = torch.tensor([0], device=device)
    kv_copy.scatter(part(cache), slots, part(src), backend=backend)
    with pytest.raises(ValueError, match="src must hold its values in memory"):
        kv_copy.scatter(part(cache), slots, part(src.conj()), backend=backend)
