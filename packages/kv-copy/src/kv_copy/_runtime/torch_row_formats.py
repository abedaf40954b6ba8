# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Reading the row formats in plain PyTorch. `device_row_formats` gives the same values in Triton."""

import torch

from .fp4 import from_fp4
from .row_formats import E8M0, FLOAT32, RowFormat
from .torch_functions import bits, read_rows


def row_sections(cache: torch.Tensor, row: RowFormat, paged: bool) -> tuple[torch.Tensor, ...]:
    """Byte views of the codes, the scales and the rope values, each with the cache's slot axes."""
    rows = bits(cache).flatten(1 + paged)
    if not row.split:
        return rows.tensor_split([row.code_bytes, row.rope_start], -1)
    page_size = cache.shape[1]
    data, scales = rows.flatten(1).tensor_split([page_size * row.data_bytes], 1)
    codes, rope = data.unflatten(1, (page_size, row.data_bytes)).tensor_split([row.code_bytes], 2)
    return codes, scales.unflatten(1, (page_size, row.scale_bytes)), rope


def _decode_scales(stored: torch.Tensor, row: RowFormat) -> torch.Tensor:
    if row.scale == E8M0:
        return (stored[:, : row.quantized // row.group].int() << 23).view(torch.float32)
    return stored.view(torch.float32 if row.scale == FLOAT32 else torch.float8_e4m3fn).float()


def decoded_rows(cache: torch.Tensor, slots: torch.Tensor, row: RowFormat, paged: bool) -> torch.Tensor:
    """bfloat16 `[*slots.shape, row.dim]`, with zeros for padding."""
    codes, scales, rope = (read_rows(section, slots.flatten(), paged) for section in row_sections(cache, row, paged))
    groups = (from_fp4(codes) if row.code_bits == 4 else codes.view(torch.float8_e4m3fn).float()).unflatten(
        1, (-1, row.group)
    )
    values = (groups * _decode_scales(scales, row)[..., None]).flatten(1).bfloat16()
    values = torch.cat([values, rope.view(torch.bfloat16)], 1) if row.rope else values
    return values.view(*slots.shape, row.dim)
