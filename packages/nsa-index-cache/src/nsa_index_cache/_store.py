"""Writing keys and scales to their pages."""

import torch

from ._checks import check_cache
from ._pages import KEY_DTYPES
from ._runtime.backend import Backend
from ._runtime.checks import check_slots_to_write, check_tensor, check_writable
from ._runtime.operation import operation
from ._runtime.parameters import Batched, WrittenCache


@operation()
def store_op(
    cache: WrittenCache,
    slots: Batched,
    keys: Batched | None,
    scales: Batched | None,
    head_dim: int,
    skip_slot: int | None,
) -> None:
    check_cache("cache", cache, head_dim)
    check_writable("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    tokens = slots.shape[0]
    if keys is not None:
        check_tensor("keys", keys, [tokens, head_dim], dtypes=KEY_DTYPES, device=cache.device)
    if scales is not None:
        check_tensor("scales", scales, [tokens], [tokens, 1], dtypes=[torch.float32], device=cache.device)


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
    """Write keys that are already quantised, and their scales, to their slots.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]`, or the same bytes in vLLM's or DeepGEMM's shape.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        keys: `float8_e4m3fn` or `float8_e4m3fnuz` `[tokens, head_dim]`, or None to leave the keys as they are.
        scales: float32 `[tokens]` or `[tokens, 1]`, or None to leave the scales as they are.
        head_dim: the width of a key.
        skip_slot: a reserved slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    store_op(cache, slots, keys, scales, head_dim, skip_slot, backend)
