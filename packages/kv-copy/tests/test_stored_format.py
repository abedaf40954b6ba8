"""The bytes of each MLA row format. Caches that users have stored hold these, so they never change."""

import pytest
import torch

import kv_copy

# Each group of 128 is 448, -224, 1 and then zeros, times its scale.
VALUES, SCALES = bytes.fromhex("7e f6 38") + bytes(125), [1, 2, 0.25, 0.75]
ROPE = bytes.fromhex("803f 00c0") + bytes(122) + bytes.fromhex("4040")  # 1, -2, zeros, 3
ROW = 4 * VALUES + bytes.fromhex("0000803f 00000040 0000803e 0000403f") + ROPE
# The last scale rounds up to 1, and its values of 336, -168 and 0.75 round to 320, -160 and 0.75.
UE8M0_ROW = (
    3 * VALUES + bytes.fromhex("7a f2 34") + bytes(125) + bytes.fromhex("0000803f 00000040 0000803e 0000803f") + ROPE
)


@pytest.fixture
def row(device):
    latent = [scale * value for scale in SCALES for value in [448, -224, 1] + [0] * 125]
    return torch.tensor([latent + [1, -2] + [0] * 61 + [3]], dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(("ue8m0", "stored"), [(False, ROW), (True, UE8M0_ROW)], ids=["exact", "ue8m0"])
def test_a_row_is_written_as_released(ue8m0, stored, row, backend, device):
    cache, slots = torch.zeros(2, 656, dtype=torch.uint8, device=device), torch.tensor([1], device=device)
    kv_copy.scatter_mla_fp8(cache, slots, *row.split(512, 1), ue8m0=ue8m0, backend=backend)
    assert bytes(cache.flatten().tolist()) == bytes(656) + stored


def test_a_released_row_is_read(row, backend, device):
    cache = torch.tensor([list(ROW)], dtype=torch.uint8, device=device)
    assert torch.equal(kv_copy.gather_mla_fp8(cache, torch.tensor([0], device=device), backend=backend), row)


def fp8_groups(size, count):
    return bytes.fromhex("7e f6 38").ljust(size, b"\0") * count


# Two tokens, the second twice the first. Group g of the first has the scale 2^g, or in fp4 2^(g % 4).
V4_ROPES = [bytes.fromhex(first).ljust(128, b"\0") for first in ("803f 00c0", "0040 80c0")]  # 1, -2; and 2, -4
V41_CODES, V41_SCALES = fp8_groups(32, 16), [bytes(range(127, 143)), bytes(range(128, 144))]
FP4_CODES = bytes.fromhex("d7 01 0000 0000 0000") * 32  # 6, -3, 0.5, zeros
FP4_SCALES = [bytes.fromhex("38 40 48 50") * 8, bytes.fromhex("40 48 50 58") * 8]
NO_ROPE_SCALES = [
    bytes.fromhex("0000803f 00000040 00008040 00000041"),
    bytes.fromhex("00000040 00008040 00000041 00008041"),
]
PAGES = {
    "v32_no_rope": b"".join(fp8_groups(128, 4) + scales for scales in NO_ROPE_SCALES),
    "v4": b"".join(fp8_groups(64, 7) + rope for rope in V4_ROPES) + bytes([*range(127, 134), 0, *range(128, 135), 0]),
    "v41": b"".join(V41_CODES + scales for scales in V41_SCALES),
    "v41_split": 2 * V41_CODES + b"".join(V41_SCALES),
    "v41_fp4": b"".join(FP4_CODES + scales for scales in FP4_SCALES),
    "v41_fp4_split": 2 * FP4_CODES + b"".join(FP4_SCALES),
}


@pytest.mark.parametrize(("format", "group"), list(zip(PAGES, [128, 64, 32, 32, 16, 16], strict=True)))
def test_a_page_of_each_newer_format(format, group, backend, device):
    first, period = ([6, -3, 0.5], 4) if "fp4" in format else ([448, -224, 1], 16)
    values = [value * 2 ** (g % period) for g in range(512 // group) for value in first + [0] * (group - 3)]
    values = values[:448] + [1, -2] + [0] * 62 if format == "v4" else values
    rows = torch.tensor([values, [2 * value for value in values]], dtype=torch.bfloat16, device=device)
    stored, slots = torch.tensor(list(PAGES[format]), dtype=torch.uint8, device=device), torch.arange(2, device=device)
    cache, options = torch.full_like(stored, 9).view(1, 2, -1), {"paged": True, "format": format, "backend": backend}
    kv_copy.scatter_mla_fp8(cache, slots, rows, None, **options)
    assert bytes(cache.flatten().tolist()) == PAGES[format]
    assert torch.equal(kv_copy.gather_mla_fp8(stored.view(1, 2, -1), slots, **options), rows)
