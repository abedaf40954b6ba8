import pytest
import torch

from sparse_pagetable import compact
from testkit.buffers import assert_same_bits


@pytest.mark.parametrize("k", [0, 1, 256, 257, 2048, 2051, 5000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_against_a_loop(k, dtype, backend, place):
    info = torch.iinfo(dtype)
    slots = torch.randint(info.max, (5, k), dtype=dtype)
    slots[torch.rand(5, k) < torch.tensor([0, 0.01, 0.5, 0.99, 1])[:, None]] = -1
    slots[2, ::7] = info.min
    valid = [[slot for slot in row if slot >= 0] for row in slots.tolist()]
    compacted, counts = compact(place(slots), backend=backend)
    assert_same_bits(compacted, torch.tensor([row + [-1] * (k - len(row)) for row in valid], dtype=dtype))
    assert_same_bits(counts, torch.tensor([len(row) for row in valid], dtype=torch.int32))


def test_either_result_may_be_left_out(backend, place):
    slots = place(torch.tensor([[-1, 0, -5, 7, 7]], dtype=torch.int32))
    compacted, counts = place(torch.zeros_like(slots)), place(torch.zeros(1, dtype=torch.int32))
    compact(slots, out=(compacted, None), backend=backend)
    compact(slots, out=(None, counts), backend=backend)
    assert (compacted.tolist(), counts.tolist()) == ([[0, 7, 7, -1, -1]], [3])


@pytest.mark.parametrize("shape", [(0, 8), (513, 300), pytest.param((70000, 2051), marks=pytest.mark.gpu)], ids=str)
def test_no_queries_or_many(shape, device):
    slots = torch.randint(-3, 9, shape, dtype=torch.int32, device=device)
    for ours, expected in zip(compact(slots, backend="triton"), compact(slots, backend="torch"), strict=True):
        assert torch.equal(ours, expected)
