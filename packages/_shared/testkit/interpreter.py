"""Mend Triton's interpreter so that it rounds to bfloat16 as a GPU does."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def mend():
    convert_float = interpreter._convert_float

    def convert(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):  # the interpreter truncates
            return torch.from_numpy(np.array(data)).bfloat16().view(torch.int16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.array(data).view(np.uint16).astype(np.uint32) << 16
        return convert_float(data, source, target, rounding)

    interpreter._convert_float = convert
