"""States kept in a pool, and updated in place."""

import torch

from . import reference
from ._checks import check_causal_conv1d, check_update_states
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_update_states: Operation[None] = Operation(
    "update_states",
    "Tensor(a!) pool, Tensor slots, Tensor x, Tensor cu_seqlens, Tensor|bool has_initial_state",
    "SymInt? skip_slot",
    check=check_update_states,
    plan="update_states.plan_update_states",
    reference=reference.update_states,
)
_causal_conv1d: Operation[torch.Tensor] = Operation(
    "causal_conv1d",
    "Tensor(a!) pool, Tensor slots, Tensor x, Tensor cu_seqlens, Tensor|bool has_initial_state, "
    "Tensor weight, Tensor? bias",
    "str? activation, SymInt? skip_slot",
    results=1,
    check=check_causal_conv1d,
    plan="causal_conv1d.plan_causal_conv1d",
    reference=reference.causal_conv1d,
)


def update_states(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_initial_state: bool | torch.Tensor,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Shift each sequence's tokens into `pool[slots]`, bit for bit. For inference: no gradient is recorded.

    Args:
        pool: `[slots, dim, state_len]`, oldest first, with either of the last two dimensions contiguous, or neither.
        slots: int32 or int64 `[sequences]`. A sequence whose slot is negative or past the end is skipped.
        x: `[tokens, dim]` in the pool's dtype, the sequences packed one after another.
        cu_seqlens: int32 or int64 `[sequences + 1]`; sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`. It is
            skipped unless `0 <= start < end <= tokens`.
        has_initial_state: a bool, or bool `[sequences]`. Where False, zeros stand for the slot's old contents.
        skip_slot: one more slot whose sequence is skipped.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    _update_states((pool, slots, x, cu_seqlens, has_initial_state), (skip_slot,), backend)


def causal_conv1d(
    pool: torch.Tensor,
    slots: torch.Tensor,
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    has_initial_state: bool | torch.Tensor,
    activation: str | None = None,
    skip_slot: int | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the depthwise causal convolution `[tokens, dim]` of each sequence, and `update_states`, in one launch.

    `out[t] = activation(bias + sum over k of weight[:, k] * x[t - width + 1 + k])`, in float32, where the state's
    last `width - 1` columns precede the sequence. Any chunking gives the same bits. Skipped sequences, and tokens
    in no sequence, give zeros. For inference: no gradient is recorded.

    Args:
        pool: as for `update_states`, in float16, bfloat16 or float32, with `state_len >= width - 1`.
        slots: as for `update_states`.
        x: as for `update_states`.
        cu_seqlens: as for `update_states`.
        weight: `[dim, width]` in any of those dtypes, for a width of 1 to 64.
        bias: `[dim]` in any of those dtypes.
        has_initial_state: as for `update_states`.
        activation: None or `"silu"`.
        skip_slot: as for `update_states`.
        out: where to put the result. It must not be `x`.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    operands = pool, slots, x, cu_seqlens, has_initial_state, weight, bias
    return _causal_conv1d(operands, (activation, skip_slot), backend, out)
