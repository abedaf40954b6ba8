"""DeepGEMM's conventions for index scores, which it calls logits. Errors use the names of our own parameters."""

from typing import Any

import torch

from .._pages import KEY_DTYPES
from .._runtime.checks import INDEX_DTYPES, MAX_ROW_ELEMENTS, check_int, check_tensor
from .._runtime.sizes import ceil_div
from .._scores import packed_scores, scores

_ROW_MULTIPLE = 256  # columns: the engines' top-k kernels count on rows that are a multiple of 1,024 bytes apart


def values_and_scales(name: str, pair: object) -> tuple[torch.Tensor, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        got = f"{len(pair)} items" if isinstance(pair, (tuple, list)) else type(pair).__name__
        raise TypeError(f"{name} must be a pair of values and scales, got {got}")
    return pair[0], pair[1]


def _padded(width: int) -> int:
    check_int("max_len", width, 0, MAX_ROW_ELEMENTS)
    return ceil_div(width, _ROW_MULTIPLE) * _ROW_MULTIPLE


def _check_indices(indices: torch.Tensor | None, context_lens: torch.Tensor) -> None:
    """They only tell DeepGEMM's schedule which rows of the table are alike."""
    if indices is not None:
        check_tensor("indices", indices, [context_lens.shape[0]], dtypes=INDEX_DTYPES, device=context_lens.device)


def packed_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    max_len: int | None,
    fill: bool,
) -> torch.Tensor:
    """Without `max_len`, there is a column for each key."""
    keys, scales = values_and_scales("kv", kv)
    check_tensor("keys", keys, ["tokens", "head_dim"], dtypes=KEY_DTYPES)
    width, relative = keys.shape[0] if max_len is None else max_len, max_len is not None
    padded = packed_scores(keys, scales, q, weights, starts, ends, max_len=_padded(width), fill=fill, relative=relative)
    return padded[:, :width]


def paged_logits(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    page_table: torch.Tensor,
    max_len: int,
    fill: bool,
    indices: torch.Tensor | None,
) -> torch.Tensor:
    check_tensor("cache", cache, dtypes=[torch.uint8])
    check_tensor("q", q, ["batch", "next_n", "heads", "head_dim"])
    batch, next_n, _, _ = q.shape
    check_tensor("context_lens", context_lens, [batch, next_n], dtypes=INDEX_DTYPES, device=cache.device)
    check_tensor("page_table", page_table, [batch, "pages"])
    _check_indices(indices, context_lens)
    q, lengths, per_row = q.flatten(0, 1), context_lens.flatten(), max(next_n, 1)
    padded = scores(
        cache, page_table, q, weights, lengths, queries_per_row=per_row, max_len=_padded(max_len), fill=fill
    )
    return padded[:, :max_len]


def empty_schedule(
    context_lens: torch.Tensor, page_size: int, num_sms: int, indices: torch.Tensor | None
) -> torch.Tensor:
    """Our kernel makes its own. Engines still copy this one to a buffer of DeepGEMM's shape."""
    check_tensor("context_lens", context_lens, ["batch", "next_n"], ["batch"], dtypes=INDEX_DTYPES)
    check_int("page_size", page_size, 1)
    check_int("num_sms", num_sms, 1)
    _check_indices(indices, context_lens)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)
