"""The arguments that vLLM and SGLang spell alike."""

import torch

from .._runtime.checks import check_int, check_tensor


def activation_name(activation: bool | str | None) -> str | None:
    return ("silu" if activation else None) if isinstance(activation, bool) else activation


def checked_skip_slot(name: str, slot: int | None, indices: torch.Tensor | None) -> int | None:
    """Without indices, sequence i has slot i, and none is padding."""
    if slot is not None and type(slot) is not int:
        check_int(name, slot)
    return None if indices is None else slot


def packed_tokens(x: torch.Tensor, query_start_loc: torch.Tensor | None) -> torch.Tensor:
    """`[dim, tokens]` as `[tokens, dim]`."""
    if not (isinstance(x, torch.Tensor) and x.ndim == 2 and query_start_loc is not None):
        check_tensor("x", x, ["dim", "tokens"])
        check_tensor("query_start_loc", query_start_loc)
    return x.T
