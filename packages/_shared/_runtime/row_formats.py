"""The quantised row formats of MLA caches. Checks, references and kernels all follow from the table here.

A row holds codes, then a scale for each group of them, then any rope values in bfloat16. In a split format the scales
lie apart: a page holds each row's codes and rope, and then each row's scales.
"""

from typing import NamedTuple

import torch

from .checks import check_tensor, check_word_aligned, slot_axes

LATENT_DIM, ROPE_DIM = 512, 64  # the first 512 of a row's values are MLA's value vector, in every format
CACHE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
FLOAT32, E8M0, E4M3 = range(3)  # the types of a scale. e8m0 is the exponent of a float32


class RowFormat(NamedTuple):
    """Triton drops the properties of a constexpr tuple, so derived sizes are fields too."""

    quantized: int  # how many of the first values are codes
    code_bits: int  # 8 for e4m3; 4 for e2m1, with the even index in the low nibble
    group: int  # codes for each scale
    scale: int  # its type
    rope: int
    split: bool
    dim: int
    code_bytes: int
    scale_bytes: int  # padded with zeros to whole words
    rope_start: int
    data_bytes: int  # from one row's codes to the next one's
    row_bytes: int


def _format(quantized: int, code_bits: int, group: int, scale: int, rope: int = 0, split: bool = False) -> RowFormat:
    code_bytes, scale_bytes = quantized * code_bits // 8, quantized // group * (4 if scale == FLOAT32 else 1)
    scale_bytes += -scale_bytes % 4
    rope_start = code_bytes if split else code_bytes + scale_bytes
    sizes = quantized + rope, code_bytes, scale_bytes, rope_start, rope_start + 2 * rope
    return RowFormat(quantized, code_bits, group, scale, rope, split, *sizes, code_bytes + scale_bytes + 2 * rope)


FORMATS = {
    "v32": _format(512, 8, 128, FLOAT32, rope=ROPE_DIM),
    "v32_no_rope": _format(512, 8, 128, FLOAT32),
    "v4": _format(448, 8, 64, E8M0, rope=ROPE_DIM, split=True),
    "v41": _format(512, 8, 32, E8M0),
    "v41_fp4": _format(512, 4, 16, E4M3),
    "v41_split": _format(512, 8, 32, E8M0, split=True),
    "v41_fp4_split": _format(512, 4, 16, E4M3, split=True),
}


def check_format(name: str, format: object, paged: bool) -> RowFormat:
    if not isinstance(format, str):
        raise TypeError(f"{name} must be a str, got {type(format).__name__}")
    if format not in FORMATS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, FORMATS))}, got {format!r}")
    if FORMATS[format].split and paged is False:
        raise ValueError(f"paged must be True for {name}={format!r}, whose pages end with their scales, got False")
    return FORMATS[format]


def check_formatted_cache(name: str, cache: torch.Tensor, row: RowFormat, paged: bool) -> None:
    """Require rows of the format's width, with or without an axis for the one head."""
    leading, width = slot_axes(paged), row.row_bytes
    check_tensor(name, cache, [*leading, width], [*leading, 1, width], dtypes=CACHE_DTYPES)
    if cache.stride(-1) != 1 or any(cache.stride(axis) % 4 and cache.shape[axis] > 1 for axis in range(len(leading))):
        raise ValueError(
            f"{name} must have contiguous rows a multiple of 4 bytes apart, got strides {list(cache.stride())}"
        )
    if row.split and cache.shape[1] > 1 and cache.stride(1) != width:
        raise ValueError(f"{name} must have contiguous pages in a split format, got strides {list(cache.stride())}")
    check_word_aligned(name, cache)
