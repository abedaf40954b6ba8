"""Writing keys and scales to their pages."""

import torch

from . import reference
from ._checks import check_store
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_store: Operation[None] = Operation(
    "store",
    "Tensor(a!) cache, Tensor slots, Tensor? keys, Tensor? scales",
    "int head_dim, SymInt? skip_slot",
    check=check_store,
    plan="store.plan_store",
    reference=reference.store,
)


def store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
    *,
    head_dim: int = 128,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Write each token's key and scale to its slot, in one launch. For inference: no gradient is recorded.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]` or `[pages, page_size, head_dim + 4]`. Either way a
            page holds all its keys, then all its scales.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        keys: `float8_e4m3fn` or `float8_e4m3fnuz` `[tokens, head_dim]`, or None to leave the keys as they are.
        scales: float32 `[tokens]` or `[tokens, 1]`, or None to leave the scales as they are.
        head_dim: bytes in a key.
        skip_slot: one more slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    _store((cache, slots, keys, scales), (head_dim, skip_slot), backend)
