"""fp8 by search through a table of its values, to check the references and kernels against."""

import numpy as np
import torch


def every_value(dtype):
    """Each bit pattern of a dtype of one or two bytes."""
    integers = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return integers.view(dtype)


def nearest_fp8(x, dtype):
    """The bytes of the nearest finite value, or of the even one at a tie."""
    values = every_value(dtype)[:128].double().numpy()
    values, x = values[np.isfinite(values)], np.asarray(x, dtype=np.float64)
    midpoints = (values[:-1] + values[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
    code = np.where(below % 2 == 0, below, above)
    fnuz = "fnuz" in str(dtype)
    code |= 0x80 * (np.signbit(x) & ((code > 0) | (not fnuz)))
    return torch.from_numpy(np.where(np.isnan(x), 0x80 if fnuz else 0x7F, code).astype(np.uint8)).view(dtype)


def divided(x, scale):
    """The correctly rounded float32 quotient."""
    with np.errstate(all="ignore"):
        return x.float().cpu().numpy() / np.asarray(scale, dtype=np.float32)


def quantized_one_by_one(rows, ue8m0, dtype):
    values, scales = torch.zeros(rows.shape, dtype=torch.uint8), []
    for i, row in enumerate(rows):
        amax = max([abs(value) for value in row.tolist() if value == value] + [1e-4])
        scale = np.float32(amax) / np.float32(224 if "fnuz" in str(dtype) else 448)
        scales.append(2.0 ** np.ceil(np.log2(float(scale))) if ue8m0 else float(scale))
        values[i] = nearest_fp8(divided(row, scales[-1]), dtype).view(torch.uint8)
    return values.view(dtype), torch.tensor(scales, dtype=torch.float32)


def awkward_rows(dim, dtype):
    """Rows of ordinary values, zeros of both signs, tiny values, outliers, NaN and infinities."""
    rows = torch.randn(14, dim) * torch.tensor([1, 1, 0, 1e-40, 1e-7, 3e-5, 300, 1, 1, 1, 1, 1, 1, 1])[:, None]
    largest = torch.finfo(dtype).max
    for row, value in enumerate([448, 448.0001, 6e4, -largest, torch.nan, -torch.inf], 7):
        rows[row, -1:] = value
    rows[13] = torch.nan
    return rows.to(dtype)
