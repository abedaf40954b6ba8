"""e2m1, two codes to a byte, in plain PyTorch. `device_fp4` gives the same bytes in Triton."""

import torch

FP4_MAX = 6.0
MIN_FP4_SCALE = 2.0**-9  # the least e4m3 value


def to_fp4(x: torch.Tensor) -> torch.Tensor:
    """Round float32 to nearest even and saturate. e2m1 has no NaN, which becomes 6 as it does on a GPU."""
    x = x.nan_to_num(FP4_MAX).clamp(-FP4_MAX, FP4_MAX)
    size = x.abs()
    steps = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = (steps + 8 * x.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def from_fp4(packed: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    steps = (codes & 7).float()
    size = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    return torch.where(codes < 8, size, -size)
