"""The released bytes of the fp8 MLA row. Caches that users have stored hold these, so they never change."""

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
