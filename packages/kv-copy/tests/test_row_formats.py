import numpy as np
import pytest
import torch

import kv_copy
from kv_copy._runtime.row_formats import FORMATS
from testkit.buffers import as_bytes, assert_same_bits, random_bits
from testkit.fp8 import awkward_rows, divided, nearest_fp8, quantized_one_by_one

FP8 = torch.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp4_one_by_one(groups):
    """Each group's bytes, its scale's byte, and the values that they stand for."""
    amax = np.abs(groups.float().numpy()).max(1)
    scales = nearest_fp8(np.maximum(amax * np.float32(1 / 6), 2**-9), FP8)
    quotients = np.nan_to_num(divided(groups, scales.float()[:, None]), nan=6).astype(np.float64)
    below, above = (np.searchsorted((E2M1[:-1] + E2M1[1:]) / 2, np.abs(quotients), side) for side in ("left", "right"))
    steps = np.where(below % 2 == 0, below, above)
    codes, values = steps + 8 * np.signbit(quotients), torch.tensor(np.copysign(E2M1[steps], quotients))
    return torch.tensor(codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales, values.float() * scales.float()[:, None]


def fp8_one_by_one(groups, exponent_only, ue8m0):
    codes, scales = quantized_one_by_one(groups, ue8m0 or exponent_only, FP8)
    stored = (scales.log2() + 127).clamp(max=255).byte() if exponent_only else scales
    return codes, stored, codes.float() * scales[:, None]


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


@pytest.mark.parametrize(
    ("format", "source", "ue8m0", "latent_dim"),
    [
        ("v32", torch.bfloat16, False, 512),
        ("v32", torch.float32, False, 540),
        ("v32", torch.float16, True, 576),
        ("v32_no_rope", torch.float32, True, 512),
        ("v4", torch.bfloat16, False, 448),
        ("v4", torch.float16, False, 512),
        ("v41", torch.bfloat16, False, 448),
        ("v41_split", torch.float32, False, 512),
        ("v41_fp4", torch.bfloat16, False, 512),
        ("v41_fp4_split", torch.float32, False, 448),
    ],
    ids=str,
)
def test_rows_against_a_loop(format, source, ue8m0, latent_dim, backend, place):
    row = FORMATS[format]
    quantized, rope = awkward_rows(row.quantized, source), torch.randn(14, row.rope).to(source)
    parts = map(place, torch.cat([quantized, rope], 1)[:, None].tensor_split([latent_dim], 2))
    cache, slots = (
        place(random_bits((7, 2, 1, row.row_bytes), FP8), "sliced", contiguous_rows=True),
        place(torch.arange(14)),
    )
    kv_copy.scatter_mla_fp8(cache, slots, *parts, paged=True, format=format, ue8m0=ue8m0, backend=backend)

    groups = quantized.view(-1, row.group)
    *stored, values = fp4_one_by_one(groups) if "fp4" in format else fp8_one_by_one(groups, "v4" in format, ue8m0)
    codes, scales = (as_bytes(part).view(14, -1) for part in stored)
    scales, rope = torch.nn.functional.pad(scales, (0, format == "v4")), rope.bfloat16()
    rope_bytes = as_bytes(rope).view(14, 2 * row.rope)
    sections = [torch.cat([codes, rope_bytes], 1), scales] if row.split else [torch.cat([codes, scales, rope_bytes], 1)]
    assert_same_bits(as_bytes(cache).reshape(7, -1), torch.cat([section.reshape(7, -1) for section in sections], 1))

    rows = kv_copy.gather_mla_fp8(cache, slots.view(2, 7).T, paged=True, format=format, backend=backend)
    expected = torch.cat([values.view(14, -1).bfloat16(), rope], 1)
    torch.testing.assert_close(rows.cpu().transpose(0, 1).flatten(0, 1), expected, rtol=0, atol=0, equal_nan=True)


def test_every_tie_of_fp4_goes_to_the_even_code(backend, place):
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    scales = torch.tensor([1, 1.125, 1.25, 1.375, 1.5, 1.625, 1.75, 1.875]) * torch.tensor([[1], [2**-6], [8], [128]])
    latent = (torch.cat([ties, -ties]) * scales.view(-1, 1)).view(1, 512)
    cache, slots = place(torch.zeros(1, 288, dtype=torch.uint8)), place(torch.tensor([0]))
    kv_copy.scatter_mla_fp8(cache, slots, place(latent), None, format="v41_fp4", backend=backend)
    assert bytes(cache[0, :256].tolist()) == bytes.fromhex("07 22 44 66 8f aa cc ee") * 32


@pytest.mark.parametrize(
    ("format", "min_scale", "scale"),
    [("v32", None, 2**-12 / 448), ("v32", 2**-4, 2**-4), ("v41", 1e-4, 127 - 13), ("v41_fp4", 2**-6, 0x08)],
)
def test_min_scale(format, min_scale, scale, backend, place):
    row, latent = FORMATS[format], place(torch.full((1, 512), 2.0**-12))
    cache, slots = place(torch.full((1, row.row_bytes), 9, dtype=torch.uint8)), place(torch.tensor([0]))
    kv_copy.scatter_mla_fp8(cache, slots, latent, None, format=format, min_scale=min_scale, backend=backend)
    scales = cache[0, row.code_bytes : row.rope_start].view(torch.float32 if format == "v32" else torch.uint8)
    assert scales.unique().tolist() == [np.float32(scale)]
    assert not cache[0, row.rope_start :].any()


def test_min_scale_replaces_the_floor_of_amax(backend, place):
    cache, slots = place(torch.zeros(1, 656, dtype=torch.uint8)), place(torch.tensor([0]))
    latent = place(torch.full((1, 512), 448 * 2.0**-30))
    kv_copy.scatter_mla_fp8(cache, slots, latent, None, min_scale=1e-12, backend=backend)
    assert cache[0, 512:528].view(torch.float32).tolist() == [2**-30] * 4


@pytest.mark.parametrize("format", ["v32", "v4", "v41_split", "v41_fp4_split"])
@pytest.mark.parametrize("disjoint", [False, True])
def test_a_moved_row_keeps_its_scales(format, disjoint, backend, place):
    row, slots, options = FORMATS[format], torch.arange(6), {"paged": True, "format": format}
    layers = torch.zeros(2, 2, 3, row.row_bytes, dtype=torch.uint8)
    for cache in layers:
        kv_copy.reference.scatter_mla_fp8(cache, slots, torch.randn(6, row.dim) * 4 ** slots[:, None], None, **options)
    caches = [place(cache, "sliced", contiguous_rows=True) for cache in layers]
    src, dst, sources = ([0, 4], [5, 1], [0, 4, 2, 3, 4, 0]) if disjoint else ([0, 4], [4, 0], [4, 1, 2, 3, 0, 5])
    kv_copy.move(caches, *place(torch.tensor([src, dst])), disjoint=disjoint, backend=backend, **options)
    for cache, before in zip(caches, layers, strict=True):
        moved = kv_copy.reference.gather_mla_fp8(cache.cpu(), slots, **options)
        assert_same_bits(moved, kv_copy.reference.gather_mla_fp8(before, torch.tensor(sources), **options))


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        (lambda buffer: buffer[:1152].view(2, 576), {}, r"must have shape \[slots, 656\]"),
        (lambda buffer: buffer[:1056].view(2, 528), {"format": "v41_fp4"}, r"must have shape \[slots, 288\]"),
        (lambda buffer: buffer[:2624].view(2, 1312)[:, ::2], {}, "contiguous rows"),
        (lambda buffer: buffer[:1316].view(2, 658)[:, :656], {}, "multiple of 4 bytes apart"),
        (lambda buffer: buffer[2:1314].view(2, 656), {}, "4-byte boundary"),
        (lambda buffer: buffer[:1312].view(2, 656), {"format": "v5"}, "format must be one of 'v32', .* got 'v5'"),
        (lambda buffer: buffer[:1168].view(2, 584), {"format": "v4"}, "paged must be True for format='v4'"),
        (lambda buffer: buffer[:1200].view(1, 2, 600)[..., :584], {"format": "v4", "paged": True}, "contiguous pages"),
    ],
)
def test_caches_of_another_layout_are_refused(view, options, message, backend, device):
    buffer, slots = torch.zeros(3000, dtype=torch.uint8, device=device), torch.tensor([0], device=device)
    options = {"format": "v32", "backend": backend, **options}
    with pytest.raises(ValueError, match=message):
        kv_copy.scatter_mla_fp8(view(buffer), slots, torch.ones(1, 512, device=device), None, **options)
    with pytest.raises(ValueError, match=message):
        kv_copy.gather_mla_fp8(view(buffer), slots, **options)
    with pytest.raises(ValueError, match=message):
        kv_copy.move([view(buffer)], slots, slots + 1, **options)
    assert not buffer.any()


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [
        ((512, 64), {}, "latent must have, with rope, the 512 values of a row in format='v41_fp4', got 512 and 64"),
        ((64, 448), {}, "rope must be at most 64 wide, got 448"),
        ((448, 0), {}, "got 448 and 0"),
        ((512, 0), {"ue8m0": True}, "ue8m0 must be False"),
        ((512, 0), {"min_scale": 0}, "min_scale must be from"),
        ((512, 0), {"min_scale": float("nan")}, "min_scale must be from"),
    ],
)
def test_writes_that_do_not_suit_the_format_are_refused(widths, options, message, backend, device):
    cache, slots = torch.zeros(1, 288, dtype=torch.uint8, device=device), torch.tensor([0], device=device)
    parts = (torch.ones(1, width, device=device) for width in widths)
    with pytest.raises(ValueError, match=message):
        kv_copy.scatter_mla_fp8(cache, slots, *parts, format="v41_fp4", backend=backend, **options)
    assert not cache.any()
