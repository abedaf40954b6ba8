"""What each operation accepts and returns, for both back ends."""

import torch

from ._runtime.checks import (
    FLOAT_DTYPES,
    INT32_MAX,
    Result,
    check_cu_seqlens,
    check_int,
    check_slots_to_write,
    check_tensor,
    check_writable,
)

MAX_WIDTH = 64  # a filter's taps are held in registers
MAX_POOL_STATE_LEN = 2**30


def _check_sequences(x: torch.Tensor, cu_seqlens: torch.Tensor) -> None:
    check_tensor("x", x, ["tokens", "dim"])
    if x.dtype.itemsize > 8:
        raise TypeError(f"x must have a dtype of at most 8 bytes, got {x.dtype}")
    check_cu_seqlens(cu_seqlens, x.device)


def check_last_states(
    x: torch.Tensor, cu_seqlens: torch.Tensor, initial_states: torch.Tensor | None, state_len: int
) -> list[Result]:
    _check_sequences(x, cu_seqlens)
    check_int("state_len", state_len, 0, INT32_MAX)
    dim = x.shape[1]
    shape = (cu_seqlens.shape[0] - 1, dim, state_len)
    if initial_states is not None:
        check_tensor("initial_states", initial_states, shape, dtypes=[x.dtype], device=x.device)
    return [Result(shape, x.dtype, strides=(state_len * dim, 1, dim))]


def check_update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    skip_slot: int | None,
) -> None:
    _check_sequences(x, cu_seqlens)
    check_tensor("pool", pool, ["slots", x.shape[1], "state_len"], dtypes=[x.dtype], device=x.device)
    if pool.shape[2] > MAX_POOL_STATE_LEN:
        raise ValueError(f"pool must have a state_len of at most {MAX_POOL_STATE_LEN}, got {pool.shape[2]}")
    check_writable("pool", pool)
    sequences = cu_seqlens.shape[0] - 1
    check_slots_to_write(slots, skip_slot, x.device, sequences)
    if isinstance(has_initial_state, torch.Tensor):
        check_tensor("has_initial_state", has_initial_state, [sequences], dtypes=[torch.bool], device=x.device)
    elif not isinstance(has_initial_state, bool):
        raise TypeError(f"has_initial_state must be a bool or a torch.Tensor, got {type(has_initial_state).__name__}")


def check_causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_state: bool | torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    skip_slot: int | None,
) -> list[Result]:
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    check_update_states(pool, slots, x, cu_seqlens, has_initial_state, skip_slot)
    check_tensor("weight", weight, [x.shape[1], "width"], dtypes=FLOAT_DTYPES, device=x.device)
    width, state_len = weight.shape[1], pool.shape[2]
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"weight must have a width of 1 to {MAX_WIDTH}, got {width}")
    if state_len < width - 1:
        raise ValueError(f"pool must have a state_len of at least {width - 1} for a width of {width}, got {state_len}")
    if bias is not None:
        check_tensor("bias", bias, [x.shape[1]], dtypes=FLOAT_DTYPES, device=x.device)
    if not (activation is None or isinstance(activation, str)):
        raise TypeError(f"activation must be None or a str, got {type(activation).__name__}")
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}")
    return [Result(tuple(x.shape), x.dtype)]
