"""What each operation accepts and returns, for both back ends."""

import torch

from ._layout import KEY_DTYPES, check_cache, page_size_of
from ._runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Result,
    check_bool,
    check_cu_seqlens,
    check_dtype,
    check_int,
    check_slots_to_write,
    check_table_rows,
    check_tensor,
    check_writable,
)

MAX_ROW_ELEMENTS = 2**30
# A query's heads stay on the chip while its keys stream past.
MAX_SCORED_HEADS, MAX_SCORED_DIM = 128, 256


def check_store(
    cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor | None,
    scales: torch.Tensor | None,
    head_dim: int,
    skip_slot: int | None,
) -> None:
    check_cache(cache, head_dim)
    check_writable("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    tokens = slots.shape[0]
    if keys is not None:
        check_tensor("keys", keys, [tokens, head_dim], dtypes=KEY_DTYPES, device=cache.device)
    if scales is not None:
        check_tensor("scales", scales, [tokens], [tokens, 1], dtypes=[torch.float32], device=cache.device)


def _check_format(ue8m0: bool, dtype: torch.dtype) -> None:
    check_bool("ue8m0", ue8m0)
    check_dtype("dtype", dtype, KEY_DTYPES)


def check_quantize(x: torch.Tensor, ue8m0: bool, dtype: torch.dtype) -> list[Result]:
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    if x.ndim == 0 or x.shape[-1] > MAX_ROW_ELEMENTS:
        raise ValueError(f"x must have shape [..., dim] with dim at most {MAX_ROW_ELEMENTS}, got {list(x.shape)}")
    _check_format(ue8m0, dtype)
    return [Result(tuple(x.shape), dtype), Result(tuple(x.shape[:-1]), torch.float32)]


def check_quantize_store(
    cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, ue8m0: bool, dtype: torch.dtype, skip_slot: int | None
) -> None:
    check_tensor("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    check_tensor("keys", keys, [slots.shape[0], "head_dim"], dtypes=FLOAT_DTYPES, device=cache.device)
    check_cache(cache, keys.shape[1])
    check_writable("cache", cache)
    _check_format(ue8m0, dtype)


def check_gather(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    num_tokens: int,
    head_dim: int,
    dtype: torch.dtype,
) -> list[Result]:
    check_cache(cache, head_dim)
    check_int("num_tokens", num_tokens, 0)
    check_dtype("dtype", dtype, KEY_DTYPES)
    check_tensor("page_table", page_table, ["pages"], ["requests", "pages"], dtypes=INDEX_DTYPES, device=cache.device)
    if page_table.ndim != (1 if cu_seqlens is None else 2):
        raise ValueError(
            "page_table must be 1-D for one sequence, or 2-D with cu_seqlens for a batch, "
            f"got shape {list(page_table.shape)} {'without' if cu_seqlens is None else 'with'} cu_seqlens"
        )
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, cache.device, page_table.shape[0])
    elif num_tokens > (covered := page_table.shape[0] * page_size_of(cache, head_dim)):
        raise ValueError(f"num_tokens must be at most the {covered} that page_table covers, got {num_tokens}")
    return [Result((num_tokens, head_dim), dtype), Result((num_tokens,), torch.float32)]


def check_scores(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    q_scales: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    max_len: int | None,
    fill: bool,
) -> list[Result]:
    check_tensor("cache", cache)
    device = cache.device
    check_tensor("q", q, ["queries", "heads", "head_dim"], dtypes=KEY_DTYPES, device=device)
    queries, heads, head_dim = q.shape
    if heads > MAX_SCORED_HEADS or head_dim > MAX_SCORED_DIM:
        raise ValueError(
            f"q must have at most {MAX_SCORED_HEADS} heads of at most {MAX_SCORED_DIM}, got {heads} of {head_dim}"
        )
    check_cache(cache, head_dim)
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES, device=device)
    check_tensor("weights", weights, [queries, heads], dtypes=[torch.float32], device=device)
    if q_scales is not None:
        check_tensor("q_scales", q_scales, [queries, heads], dtypes=[torch.float32], device=device)
    check_tensor("lengths", lengths, [queries], dtypes=INDEX_DTYPES, device=device)
    check_table_rows("q", queries, page_table, cu_seqlens, rows)
    check_bool("fill", fill)
    if max_len is None:
        max_len = page_table.shape[1] * page_size_of(cache, head_dim)
    check_int("max_len", max_len, 0, MAX_ROW_ELEMENTS)
    return [Result((queries, max_len), torch.float32)]
