"""The checks that several operations share."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch

from ._runtime.checks import FLOAT_DTYPES, TINY_FLOAT32, check_bool, check_float, check_int, check_tensor
from ._runtime.parameters import Free

MAX_DIM = 576
MAX_LENGTH = 2**30  # positions are 32-bit in the kernels, and two of them are added
MAX_SINK = 1e38  # a larger sink counts as this, which stays finite in base 2
MAX_SOFTCAP = 2.0**100  # a larger cap counts as this. Ordinary logits divided by it would be flushed to zero

Sequences = Annotated[torch.Tensor, Free(0, 1)]  # [batch, seq, heads, dim]
Scores = Annotated[torch.Tensor, Free(0, 2, 3)]  # [batch, heads, q_len, k_len]
Mask = Annotated[torch.Tensor | None, Free(slice(None))]


def scale_or_default(scale: float | None, dim: int) -> float:
    return max(dim, 1) ** -0.5 if scale is None else scale


def check_sizes(name: str, lengths: Sequence[int], dim: int = 0) -> None:
    if dim > MAX_DIM:
        raise ValueError(f"{name} must have a dim of at most {MAX_DIM}, got {dim}")
    for length in lengths:
        if length > MAX_LENGTH:
            raise ValueError(f"{name} must have a length of at most {MAX_LENGTH}, got {length}")


def check_groups(name: str, kv_heads: int, heads: int) -> None:
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{name} must have a number of heads that divides the {heads} query heads, got {kv_heads}")


def check_per_head(name: str, tensor: torch.Tensor | None, heads: int, device: torch.device) -> None:
    if tensor is not None:
        check_tensor(name, tensor, [heads], dtypes=FLOAT_DTYPES, device=device)


def check_mask(mask: torch.Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    if mask is None:
        return
    check_tensor("mask", mask, dtypes=(torch.bool, *FLOAT_DTYPES), device=device)
    axes = range(-min(mask.ndim, 4), 0)
    misfits = [axis for axis in axes if mask.shape[axis] != shape[axis] and mask.shape[axis] != 1]
    if mask.ndim > 4 or misfits:
        raise ValueError(f"mask must broadcast to [batch, heads, q_len, k_len] = {list(shape)}, got {list(mask.shape)}")


def check_products(q: torch.Tensor, k: torch.Tensor, scale: float | None) -> tuple[int, ...]:
    """Return the shape of `q . k`."""
    check_tensor("q", q, ["batch", "q_len", "heads", "dim"], dtypes=FLOAT_DTYPES)
    batch, q_len, heads, dim = q.shape
    check_tensor("k", k, [batch, "k_len", "kv_heads", dim], dtypes=[q.dtype], device=q.device)
    check_groups("k", k.shape[2], heads)
    check_sizes("q", [q_len], dim)
    check_sizes("k", [k.shape[1]])
    check_float("scale", scale)
    return batch, heads, q_len, k.shape[1]


def check_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> tuple[int, ...]:
    """Return their shape."""
    shape = check_products(q, k, scale)
    check_softmax(shape, q.device, mask, causal, window, alibi, softcap, sinks)
    return shape


def check_softmax(
    shape: Sequence[int], device: torch.device, mask: torch.Tensor | None, causal: bool, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
) -> None:  # fmt: skip
    """The options that turn scores of this shape into probabilities."""
    check_mask(mask, shape, device)
    check_per_head("alibi", alibi, shape[1], device)
    check_per_head("sinks", sinks, shape[1], device)
    check_logit_options(causal, window, softcap)


def check_logit_options(causal: bool, window: int | None, softcap: float | None) -> None:
    check_bool("causal", causal)
    if window is not None:
        check_int("window", window, 1)
        if not causal:
            raise ValueError(f"window must come with causal=True, got window={window} and causal=False")
    check_float("softcap", softcap)
    if softcap is not None and softcap < TINY_FLOAT32:
        raise ValueError(f"softcap must be positive in float32, or None for no cap, got {softcap}")


def refuse_given(reason: str, **arguments: Any) -> None:
    for name, given in arguments.items():
        if given is not None:
            raise ValueError(f"{name} must be None {reason}, got {type(given).__name__}")
