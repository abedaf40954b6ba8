"""What each operation accepts and returns, for both back ends."""

import torch

from ._runtime.checks import INT32_MAX, Result, check_cu_seqlens, check_int, check_tensor


def check_last_states(
    x: torch.Tensor, cu_seqlens: torch.Tensor, initial_states: torch.Tensor | None, state_len: int
) -> list[Result]:
    check_tensor("x", x, ["tokens", "dim"])
    if x.dtype.itemsize > 8:
        raise TypeError(f"x must have a dtype of at most 8 bytes, got {x.dtype}")
    check_cu_seqlens(cu_seqlens, x.device)
    check_int("state_len", state_len, 0, INT32_MAX)
    dim = x.shape[1]
    shape = (cu_seqlens.shape[0] - 1, dim, state_len)
    if initial_states is not None:
        check_tensor("initial_states", initial_states, shape, dtypes=[x.dtype], device=x.device)
    return [Result(shape, x.dtype, strides=(state_len * dim, 1, dim))]
