"""Reading whole sequences of keys and scales from their pages."""

from typing import Any

import torch

from . import reference
from ._checks import check_gather
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_gather: Operation[tuple[Any, Any]] = Operation(
    "gather",
    "Tensor cache, Tensor page_table, Tensor? cu_seqlens",
    "SymInt num_tokens, int head_dim, ScalarType dtype",
    results=2,
    check=check_gather,
    plan="gather.plan_gather",
    reference=reference.gather,
)


def gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    num_tokens: int,
    *,
    cu_seqlens: torch.Tensor | None = None,
    head_dim: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the keys `[num_tokens, head_dim]` and float32 scales `[num_tokens]` of one sequence or a packed batch.

    A token on a bad page, past its table row or in no request gives zeros. For inference: no gradient is recorded.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]` or `[pages, page_size, head_dim + 4]`.
        page_table: int32 or int64 `[pages]` for one sequence, `[requests, pages]` for a batch.
        num_tokens: rows in the result. One sequence's table must cover them.
        cu_seqlens: for a batch, `[requests + 1]`; request r fills rows `cu_seqlens[r]:cu_seqlens[r + 1]`.
        head_dim: bytes in a key.
        dtype: what the keys' bytes mean, `float8_e4m3fn` or `float8_e4m3fnuz`.
        out: where to put the two results. One that is None is not read, and comes back as None.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _gather((cache, page_table, cu_seqlens), (num_tokens, head_dim, dtype), backend, out)
