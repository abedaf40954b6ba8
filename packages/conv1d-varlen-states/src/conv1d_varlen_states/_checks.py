"""The checks that several operations share."""

from collections.abc import Sequence
from typing import Annotated

import torch

from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_int, check_tensor, check_writable
from ._runtime.parameters import Free, builtin
from ._runtime.plan import Result
from ._runtime.sizes import maximum

TokenTensor = Annotated[torch.Tensor, Free(0, 2)]  # `[tokens, dim]` or `[batch, dim, seqlen]`

MAX_WIDTH = 64  # a filter's taps are held in registers
MAX_DILATION = 4096
MAX_POOL_STATE_LEN = 2**30


def check_sequences(x: torch.Tensor, cu_seqlens: torch.Tensor) -> None:
    check_tensor("x", x, ["tokens", "dim"])
    if x.dtype.itemsize > 8:
        raise TypeError(f"x must have a dtype of at most 8 bytes, got {x.dtype}")
    check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, unit="sequences")


def check_per_sequence(
    name: str,
    vector: torch.Tensor | None,
    sequences: int,
    device: torch.device,
    dtypes: Sequence[torch.dtype] = INDEX_DTYPES,
) -> None:
    """None passes. So do more entries than sequences, since engines keep these vectors in buffers of one size."""
    if vector is not None:
        check_tensor(name, vector, ["sequences"], dtypes=dtypes, device=device)
        if vector.shape[0] < sequences:
            raise ValueError(f"{name} must have an entry for each of {sequences} sequences, got {vector.shape[0]}")


def check_pool(name: str, pool: torch.Tensor, x: torch.Tensor, history: int = 0) -> None:
    dtypes = FLOAT_DTYPES if x.dtype in FLOAT_DTYPES else [x.dtype]
    check_tensor(name, pool, ["slots", x.shape[1], "state_len"], dtypes=dtypes, device=x.device)
    if not history <= pool.shape[2] <= MAX_POOL_STATE_LEN:
        wanted = f"at least {history} for this filter" if pool.shape[2] < history else f"at most {MAX_POOL_STATE_LEN}"
        raise ValueError(f"{name} must have a state_len of {wanted}, got {pool.shape[2]}")
    check_writable(name, pool)


def check_room_for_drafts(name: str, pool: torch.Tensor, history: int, longest: int) -> None:
    if pool.shape[2] < history - 1 + longest:
        raise ValueError(
            f"{name} must have a state_len of at least {history - 1 + longest} to keep {longest} draft tokens for each "
            f"sequence, padding included, got {pool.shape[2]}"
        )


def history_len(weight: torch.Tensor, dilation: int = 1) -> int:
    """How far back a filter reads."""
    return (weight.shape[1] - 1) * int(builtin(dilation))


def check_filter(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    dilation: int = 1,
    max_width: int = MAX_WIDTH,
) -> None:
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    check_tensor("weight", weight, [x.shape[1], "width"], dtypes=FLOAT_DTYPES, device=x.device)
    if not 1 <= weight.shape[1] <= max_width:
        raise ValueError(f"weight must have a width of 1 to {max_width}, got {weight.shape[1]}")
    if bias is not None:
        check_tensor("bias", bias, [x.shape[1]], dtypes=FLOAT_DTYPES, device=x.device)
    if not (activation is None or isinstance(activation, str)):
        raise TypeError(f"activation must be None or a str, got {type(activation).__name__}")
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    check_int("dilation", dilation, 1, MAX_DILATION)


def result_like(name: str, x: torch.Tensor) -> Result:
    """A dense result whose tokens are contiguous if those of `x` are, and whose channels are otherwise."""
    token_axis = 0 if x.ndim == 2 else 2
    tokens, dim = maximum(x.shape[token_axis], 1), maximum(x.shape[1], 1)
    along_tokens = x.stride(token_axis) == 1 and x.stride(1) != 1
    token_stride, channel_stride = (1, tokens) if along_tokens else (dim, 1)
    strides = (token_stride, channel_stride) if x.ndim == 2 else (tokens * dim, channel_stride, token_stride)
    return Result(name, tuple(x.shape), x.dtype, strides)
