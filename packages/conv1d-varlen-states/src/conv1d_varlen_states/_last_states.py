"""Each sequence's last tokens."""

import torch

from . import reference
from ._checks import check_last_states
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_last_states: Operation[torch.Tensor] = Operation(
    "last_states",
    "Tensor x, Tensor cu_seqlens, Tensor? initial_states",
    "SymInt state_len",
    results=1,
    check=check_last_states,
    plan="last_states.plan_last_states",
    reference=reference.last_states,
)


def last_states(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_len: int,
    *,
    initial_states: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return each sequence's last `state_len` tokens as `[sequences, dim, state_len]`, oldest first, bit for bit.

    A new result has `dim` as its contiguous axis. For inference: no gradient is recorded.

    Args:
        x: `[tokens, dim]`, the sequences packed one after another.
        cu_seqlens: int32 or int64 `[sequences + 1]`; sequence s is `x[cu_seqlens[s]:cu_seqlens[s + 1]]`. Unless
            `0 <= start <= end <= tokens`, its state is zeros.
        state_len: tokens to keep.
        initial_states: the states before `x`, which fill a shorter sequence on the left. Zeros by default.
        out: where to put the result. It must not overlap `initial_states`.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _last_states((x, cu_seqlens, initial_states), (state_len,), backend, out)
