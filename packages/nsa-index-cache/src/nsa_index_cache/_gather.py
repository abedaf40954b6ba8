"""Reading whole sequences of keys and scales from their pages."""

from typing import Annotated

import torch

from ._checks import check_cache
from ._pages import KEY_DTYPES, page_size_of
from ._runtime.backend import Backend
from ._runtime.checks import INDEX_DTYPES, check_bool, check_cu_seqlens, check_dtype, check_int, check_tensor, is_traced
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, Free, Table
from ._runtime.plan import Result


@operation()  # no input is a float, so there is no gradient to lose
def gather_op(
    cache: Cache,
    page_table: Table,
    num_tokens: Annotated[int, Free()],
    cu_seqlens: Batched | None,
    head_dim: int,
    dtype: torch.dtype,
    fill: bool,
) -> tuple[Result, Result]:
    check_cache("cache", cache, head_dim)
    check_int("num_tokens", num_tokens, 0)
    check_dtype("dtype", dtype, KEY_DTYPES)
    check_bool("fill", fill)
    check_tensor("page_table", page_table, ["pages"], ["requests", "pages"], dtypes=INDEX_DTYPES, device=cache.device)
    if page_table.ndim != (1 if cu_seqlens is None else 2):
        raise ValueError(
            "page_table must be 1-D for one sequence, or 2-D with cu_seqlens for a batch, "
            f"got shape {list(page_table.shape)} {'without' if cu_seqlens is None else 'with'} cu_seqlens"
        )
    if cu_seqlens is not None:
        check_cu_seqlens("cu_seqlens", cu_seqlens, cache.device, page_table.shape[0])
    elif not (is_traced(num_tokens) or is_traced(head_dim)):
        covered = page_table.shape[0] * page_size_of(cache, head_dim)
        if num_tokens > covered:
            raise ValueError(f"num_tokens must be at most the {covered} that page_table covers, got {num_tokens}")
    return Result("keys", (num_tokens, head_dim), dtype), Result("scales", (num_tokens,), torch.float32)


def gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    num_tokens: int,
    *,
    cu_seqlens: torch.Tensor | None = None,
    head_dim: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    fill: bool = True,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Read the keys and scales of one sequence, or of a packed batch, from their pages.

    A token whose page is negative or past the end gives zeros. So does a token beyond its request's row of the table.

    Args:
        cache: uint8 `[pages, page_size * (head_dim + 4)]`, or the same bytes in vLLM's or DeepGEMM's shape.
        page_table: int32 or int64 `[pages]` for one sequence, or `[requests, pages]` for a batch.
        num_tokens: how many rows the results have. For one sequence, the table must cover that many tokens.
        cu_seqlens: int32 or int64 `[requests + 1]`, required for a batch. Request r fills the rows
            `cu_seqlens[r]:cu_seqlens[r + 1]`. A request that ends past `num_tokens` is skipped entirely.
        head_dim: the width of a key.
        dtype: the dtype in which the keys were stored, `float8_e4m3fn` or `float8_e4m3fnuz`.
        fill: whether to write zeros to the rows that no request fills. If False, those rows are left unwritten.
        out: a pair to hold the results: `[num_tokens, head_dim]` in `dtype`, and float32 `[num_tokens]`. If one of the
            two is None, that part is not read from the cache, and is returned as None.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The keys, `[num_tokens, head_dim]` in `dtype`, and their scales, float32 `[num_tokens]`.
    """
    return gather_op(cache, page_table, num_tokens, cu_seqlens, head_dim, dtype, fill, out, backend)
