"""`expand_groups`, against a loop in Python."""

import pytest
import torch

import sparse_pagetable


def expand_one_by_one(groups, length, size):
    complete = max(length, 0) // size
    positions = [group * size + member for group in groups if 0 <= group < complete for member in range(size)]
    positions += range(complete * size, length)
    return positions + [-1] * ((len(groups) + 1) * size - 1 - len(positions))


@pytest.mark.parametrize(
    ("groups", "length", "size", "expected"),
    [
        ([1], 5, 2, [2, 3, 4]),
        ([2, 0], 6, 2, [4, 5, 0, 1, -1]),
        ([-1, 2, 0], 8, 3, [0, 1, 2, 6, 7, -1, -1, -1, -1, -1, -1]),  # group 2 is the incomplete one
        ([0], 2, 4, [0, 1, -1, -1, -1, -1, -1]),
        ([0], -3, 2, [-1, -1, -1]),
        ([3, 9, 1], 5, 1, [3, 1, -1]),
        ([], 7, 4, [4, 5, 6]),
        ([2**29 - 2], 2**31 - 1, 4, list(range(2**31 - 8, 2**31 - 1))),
    ],
)
def test_small_cases(groups, length, size, expected, backend, place):
    groups, lengths = place(torch.tensor([groups], dtype=torch.int32)), place(torch.tensor([length]))
    positions = sparse_pagetable.expand_groups(groups, lengths, size, backend=backend)
    assert (positions.dtype, positions.tolist()) == (torch.int32, [expected])


@pytest.mark.parametrize(("k", "size"), [(512, 4), (1100, 3), (2049, 1), (19, 128), (9, 600)])
def test_rows_and_groups_wider_than_a_tile(k, size, backend, place):
    groups, lengths = torch.randint(-9, 3 * k, (4, k)), [0, size - 1, k * size, 3 * k * size - 1]
    positions = sparse_pagetable.expand_groups(place(groups), place(torch.tensor(lengths)), size, backend=backend)
    assert positions.tolist() == [
        expand_one_by_one(row, length, size) for row, length in zip(groups.tolist(), lengths, strict=True)
    ]


@pytest.mark.parametrize(("size", "message"), [(0, "group_size must be at least 1"), (2**30, "rows of at most")])
def test_limits(size, message, backend, device):
    groups = torch.zeros(1, 1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=message):
        sparse_pagetable.expand_groups(groups, groups[0], size, backend=backend)
