"""Each operation in plain PyTorch. This is the `torch` back end."""

import torch

from ._checks import check_last_states
from ._runtime.checks import check_out
from ._runtime.torch_functions import bits, deliver, request_spans

__all__ = ["last_states"]


@torch.no_grad()
def last_states(
    x: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_len: int,
    *,
    initial_states: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `conv1d_varlen_states.last_states`."""
    results = check_last_states(x, cu_seqlens, initial_states, state_len)
    check_out(out, results, x.device)
    start, end, in_order = (part[:, None] for part in request_spans(cu_seqlens, len(x)))
    token = end - state_len + torch.arange(state_len, device=x.device)  # [sequences, state_len]

    states = results[0].allocate(x.device)
    columns = bits(states).zero_().transpose(1, 2)
    from_x = in_order & (token >= start)
    columns[from_x] = bits(x)[token[from_x]]
    if initial_states is not None:
        sequence, step = (in_order & (token < start)).nonzero(as_tuple=True)
        columns[sequence, step] = bits(initial_states)[sequence, :, step + (end - start)[sequence, 0]]
    return deliver(states, out)
