import pytest
import torch

from sparse_pagetable import lookup
from testkit.examples import hostile_indices

INT32_MAX = 2**31 - 1
TWO_ROWS = [[10, 11], [20, 21]]


@pytest.mark.parametrize(
    ("table", "indices", "options", "expected"),
    [
        ([[10, 11, 12, 13]], [[0, 4]], {}, [[10, -1]]),
        ([[5, 2]], [[0, 65]], {"page_size": 64}, [[320, 129]]),
        ([[5, 2]], [[0, 65]], {"page_size": 64, "page_stride": 100}, [[500, 201]]),
        ([[5, -1, -7]], [[-1, -3, 4, 9]], {"page_size": 4}, [[-1] * 4]),
        (TWO_ROWS, [[0, 1]] * 3, {"cu_seqlens": [0, 2, 3]}, [[10, 11], [10, 11], [20, 21]]),
        (TWO_ROWS, [[1]] * 4, {"cu_seqlens": [1, 1, 3]}, [[-1], [21], [21], [-1]]),
        (TWO_ROWS, [[1]] * 2, {"cu_seqlens": [0, 1, 3]}, [[11], [-1]]),
        (TWO_ROWS, [[1]] * 2, {"cu_seqlens": [-1, 1, 2]}, [[-1], [21]]),
        (TWO_ROWS, [[1]], {"cu_seqlens": [0]}, [[-1]]),
        (TWO_ROWS, [[0]] * 4, {"rows": [1, 2, -1, 0]}, [[20], [-1], [-1], [10]]),
        (TWO_ROWS, [[0, 1]] * 2, {"lengths": [1, -1]}, [[10, -1], [-1, -1]]),
        ([[INT32_MAX]], [[0]], {}, [[INT32_MAX]]),
        ([[2**25, 2**26]], [[0, 64]], {"page_size": 64}, [[-1, -1]]),
        ([[INT32_MAX // 3]], [[1, 2]], {"page_size": 3}, [[INT32_MAX, -1]]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_known_slots(table, indices, options, expected, dtype, backend, place):
    def tensor(value):
        return place(torch.tensor(value, dtype=dtype)) if isinstance(value, list) else value

    options = {name: tensor(value) for name, value in options.items()}
    slots = lookup(tensor(table), tensor(indices), **options, backend=backend)
    assert (slots.dtype, slots.tolist()) == (torch.int32, expected)


@pytest.mark.parametrize("k", [1, 33, 2048, 2051])
@pytest.mark.parametrize("page_size", [1, 48, 64])
def test_against_a_loop(k, page_size, backend, place):
    table, rows = torch.randint(-1, 1000, (3, 7)), [0, 0, 2, 2, 2]
    indices, lengths = torch.randint(-2, 8 * page_size, (5, k)), torch.randint(page_size, 9 * page_size, (5,))
    expected = torch.full((5, k), -1).tolist()
    for query, (positions, length) in enumerate(zip(indices.tolist(), lengths.tolist(), strict=True)):
        pages = table[rows[query]].tolist()
        for j, position in enumerate(positions):
            if 0 <= position < min(length, 7 * page_size) and pages[position // page_size] >= 0:
                expected[query][j] = pages[position // page_size] * page_size + position % page_size
    options = {"page_size": page_size, "cu_seqlens": place(torch.tensor([0, 2, 2, 5])), "lengths": place(lengths)}
    assert lookup(place(table), place(indices), **options, backend=backend).tolist() == expected


def test_64_bit_values_are_not_cut_to_32(backend, place):
    table = place(torch.tensor([[3, 2**32, 2**58, 2**63 - 1]]))
    indices = place(torch.tensor([[64, 128, 192, *hostile_indices(256, torch.int64)]]))
    assert (lookup(table, indices, page_size=64, backend=backend) == -1).all()
    far = place(torch.tensor([[2**32 + 5]]))
    assert lookup(place(torch.tensor([[0, 0, 0, 0, 1]])), far, page_size=2**30, backend=backend).item() == 2**30 + 5


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_an_empty_table(shape, backend, place):
    table, zeros = place(torch.zeros(shape, dtype=torch.int32)), place(torch.tensor([[0]]))
    assert lookup(table, zeros, rows=zeros[0], backend=backend).tolist() == [[-1]]


@pytest.mark.parametrize("width", [2047, 2048, 2049])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_every_entry_of_rows_around_the_width_that_is_read_whole(width, dtype, backend, place):
    table, indices = torch.randint(9000, (2, width), dtype=dtype), torch.arange(width + 1, dtype=dtype).repeat(2, 1)
    assert lookup(place(table), place(indices), backend=backend).tolist() == [[*row, -1] for row in table.tolist()]


def test_in_place(backend, place):
    table, indices = torch.randint(9000, (3, 500), dtype=torch.int32), torch.randint(500, (3, 2051))
    placed = place(indices.int())
    assert lookup(place(table), placed, out=placed, backend=backend) is placed
    assert torch.equal(placed.cpu(), table.gather(1, indices))


@pytest.mark.gpu
def test_more_than_65535_requests(device):
    table = torch.randint(9000, (70000, 8), dtype=torch.int32, device=device)
    indices, cu_seqlens = torch.randint(8, (70000, 600), device=device), torch.arange(70001, device=device)
    assert torch.equal(lookup(table, indices, cu_seqlens=cu_seqlens), table.gather(1, indices))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [0, 0, 0], "cu_seqlens": [0, 3]}, "either rows or cu_seqlens"),
        ({}, "at most page_table's 2 rows, got 3"),
        ({"rows": [0, 0]}, r"rows must have shape \[3\]"),
        ({"rows": [0, 0, 0], "lengths": [1]}, r"lengths must have shape \[3\]"),
        ({"cu_seqlens": [0, 1, 2, 3]}, "cu_seqlens must have at most 3 entries"),
        ({"page_size": 0}, "page_size must be at least 1"),
        ({"page_size": 2**31}, "page_size must be at most"),
        ({"page_size": 4, "page_stride": 3}, "page_stride must be at least 4"),
    ],
)
def test_refusals(options, message, backend, place):
    options = {name: place(torch.tensor(v)) if isinstance(v, list) else v for name, v in options.items()}
    indices = place(torch.zeros(3, 2, dtype=torch.int32))
    with pytest.raises(ValueError, match=message):
        lookup(place(torch.tensor(TWO_ROWS)), indices, **options, out=indices, backend=backend)
    assert not indices.any()
