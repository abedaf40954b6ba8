"""Mend Triton's interpreter so that it rounds to bfloat16 as a GPU does, and runs under NumPy 2.4."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def mend():
    convert_float, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor

    def convert(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):  # the interpreter truncates
            return torch.from_numpy(np.array(data)).bfloat16().view(torch.int16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.array(data).view(np.uint16).astype(np.uint32) << 16
        return convert_float(data, source, target, rounding)

    def patch(tensor, *arguments):
        patch_tensor(tensor, *arguments)
        # `range(n)` calls this with a one-element array, which NumPy 2.4 no longer turns into an int.
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._convert_float, interpreter._patch_lang_tensor = convert, patch
