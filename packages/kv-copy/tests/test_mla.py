import pytest
import torch

import kv_copy
from testkit.buffers import as_bytes, assert_same_bits, random_bits
from testkit.examples import random_slots
from testkit.fp8 import awkward_rows, divided, nearest_fp8, quantized_one_by_one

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


def test_the_bytes_of_an_fp8_row(backend, place):
    cache, slots = place(torch.zeros(3, 656, dtype=torch.uint8)), place(torch.tensor([1, -1]))
    latent = torch.tensor([448.0, -896, 224, 1792]).repeat_interleave(128).expand(2, -1)
    kv_copy.scatter_mla_fp8(cache, slots, place(latent), place(torch.ones(2, 64)), backend=backend)
    scales = [0, 0, 0x80, 0x3F, 0, 0, 0, 0x40, 0, 0, 0, 0x3F, 0, 0, 0x80, 0x40]
    assert cache.tolist() == [
        [0] * 656,
        [0x7E] * 128 + [0xFE] * 128 + [0x7E] * 256 + scales + [0x80, 0x3F] * 64,
        [0] * 656,
    ]
    rows = kv_copy.gather_mla_fp8(cache, slots, backend=backend)
    assert_same_bits(rows, torch.stack([torch.cat([latent[0], torch.ones(64)]), torch.zeros(576)]).bfloat16())


def test_an_empty_batch_of_strided_rows(backend, place):
    cache, rows = place(torch.zeros(1, 656, dtype=torch.uint8)), place(torch.ones(2, 576).bfloat16(), "stepped")
    kv_copy.scatter_mla_fp8(cache, place(torch.arange(0)), *rows.split(512, 1), backend=backend)
    assert not cache.any()


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_fp8_rows_against_a_loop(source, ue8m0, backend, place):
    latent, rope = awkward_rows(512, source), torch.randn(14, 1, 64).to(source)
    cache, slots = place(random_bits((7, 2, 1, 656), FP8)), place(torch.arange(14))
    kv_copy.scatter_mla_fp8(cache, slots, place(latent), place(rope), paged=True, ue8m0=ue8m0, backend=backend)
    values, scales = quantized_one_by_one(latent.view(-1, 128), ue8m0, FP8)
    parts = [as_bytes(part).view(14, -1) for part in (values, scales, rope.bfloat16())]
    assert_same_bits(as_bytes(cache).view(14, 656), torch.cat(parts, 1))

    rows = kv_copy.gather_mla_fp8(cache, slots.view(2, 7).T, paged=True, backend=backend).transpose(0, 1)
    expected = torch.cat([(values.float() * scales[:, None]).view(14, 512), rope[:, 0]], 1).bfloat16()
    torch.testing.assert_close(rows.cpu().flatten(0, 1), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda buffer: buffer[:1152].view(2, 576), r"cache must have shape \[slots, 656\]"),
        (lambda buffer: buffer[:2624].view(2, 1312)[:, ::2], "contiguous rows"),
        (lambda buffer: buffer[:1316].view(2, 658)[:, :656], "multiple of 4 bytes apart"),
        (lambda buffer: buffer[2:1314].view(2, 656), "4-byte boundary"),
    ],
)
def test_fp8_caches_of_another_layout_are_refused(view, message, backend, device):
    buffer, slots = torch.zeros(3000, dtype=torch.uint8, device=device), torch.tensor([0], device=device)
    parts = torch.ones(1, 576, device=device).split(512, 1)
    with pytest.raises(ValueError, match=message):
        kv_copy.scatter_mla_fp8(view(buffer), slots, *parts, backend=backend)
    with pytest.raises(ValueError, match=message):
        kv_copy.gather_mla_fp8(view(buffer), slots, backend=backend)
    assert not buffer.any()
