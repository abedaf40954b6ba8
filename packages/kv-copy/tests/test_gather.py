import itertools

import pytest
import torch

import kv_copy
from testkit.buffers import assert_same_bits, random_bits
from testkit.examples import hostile_indices


@pytest.mark.parametrize("shape", [(), (9,), (2, 1, 5), (3, 2, 4), (2, 0)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("row", [(576,), (2, 80)], ids=str)
def test_slots_of_any_shape(shape, layout, row, backend, place):
    cache, slots = random_bits((10, *row), torch.float16), torch.randint(-2, 12, shape)
    expected = torch.zeros(*shape, *row, dtype=torch.float16)
    for index in itertools.product(*map(range, shape)):
        if 0 <= slots[index] < 10:
            expected[index] = cache[slots[index]]
    assert_same_bits(kv_copy.gather(place(cache), place(slots, layout), backend=backend), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_reads_as_zeros(dtype, backend, place):
    padding = hostile_indices(6, dtype)
    slots = place(torch.tensor([5, *padding], dtype=dtype))
    rows = kv_copy.gather(place(torch.ones(2, 3, 4)), slots, paged=True, backend=backend)
    assert rows.sum(1).tolist() == [4] + [0] * len(padding)


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4)], ids=str)
def test_a_cache_with_no_slots(shape, backend, place):
    rows = kv_copy.gather(place(torch.ones(shape)), place(torch.tensor([0, 1])), paged=True, backend=backend)
    assert_same_bits(rows, torch.zeros(2, 4))


def test_out_of_another_shape_is_refused(backend, device):
    cache, out = torch.ones(4, 8, device=device), torch.zeros(3, 8, device=device)
    with pytest.raises(ValueError, match=r"out must have shape \[2, 8\], got \[3, 8\]"):
        kv_copy.gather(cache, torch.tensor([0, 1], device=device), out=out, backend=backend)
    assert not out.any()
