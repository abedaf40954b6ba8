import pytest
import torch

import kv_copy
from testkit.buffers import assert_same_bits, random_bits
from testkit.examples import random_slots
from testkit.fp8 import divided, nearest_fp8

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("heads", "widths", "dtype"),
    [
        ((), (512, 64), torch.bfloat16),
        ((1,), (512, 0), FP8),
        ((), (0, 5), torch.float32),
        ((3,), (7, 9), torch.float16),
        ((), (3, 2), torch.complex128),
    ],
    ids=str,
)
def test_the_parts_land_side_by_side(heads, widths, dtype, backend, place):
    expected, rows = random_bits((4, 3, *heads, sum(widths)), dtype), random_bits((9, *heads, sum(widths)), dtype)
    cache, slots = place(expected, "sliced"), random_slots(8, 12)
    kv_copy.scatter_mla(cache, place(slots), *map(place, rows.split(widths, -1)), paged=True, backend=backend)
    kv_copy.reference.scatter(expected, slots, rows, paged=True)
    assert_same_bits(cache, expected)


def test_both_parts_are_scaled(backend, place):
    cache, rows, scale = place(torch.zeros(2, 2, 24).to(FP8)), torch.randn(2, 2, 24), torch.tensor([0.1, 3.0])
    parts = map(place, rows.split([16, 8], -1))
    kv_copy.scatter_mla(cache, place(torch.tensor([0, 1])), *parts, scale=place(scale), backend=backend)
    assert_same_bits(cache, nearest_fp8(divided(rows, scale[:, None]), FP8))


def test_parts_that_do_not_fill_a_row_are_refused(backend, device):
    cache, part = torch.zeros(2, 24, device=device), torch.ones(1, 16, device=device)
    with pytest.raises(ValueError, match="as wide as the cache's 24, got 16 and 16"):
        kv_copy.scatter_mla(cache, torch.tensor([0], device=device), part, part, backend=backend)
    assert not cache.any()
