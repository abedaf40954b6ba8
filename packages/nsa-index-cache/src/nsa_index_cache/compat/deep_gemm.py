"""Drop-in replacements for DeepGEMM's index scores, which it calls logits, in the form that SGLang calls.

They run `packed_scores` and `scores`, and so take any head count, key width and page size that those do. As in
DeepGEMM, each result is a slice of a wider tensor, with its rows a multiple of 1,024 bytes apart.
"""

import torch

from .._runtime.checks import check_int
from .._runtime.compat import renaming
from ._logits import empty_schedule, packed_logits, paged_logits

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_num_sms", "get_paged_mqa_logits_metadata"]


@renaming(
    keys="kv[0]",
    scales="kv[1]",
    starts="cu_seq_len_k_start",
    ends="cu_seq_len_k_end",
    fill="clean_logits",
    max_len="max_seqlen_k",
)
def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Score each query against a range of unpaged fp8 keys, with `packed_scores`.

    Args:
        q: `float8_e4m3fn` or `float8_e4m3fnuz` `[queries, heads, head_dim]`.
        kv: a pair: the keys, `[tokens, head_dim]` in `q`'s dtype, and their scales, float32 `[tokens]` or
            `[tokens, 1]`.
        weights: float32 `[queries, heads]`, each head's weight in the sum.
        cu_seq_len_k_start: int32 or int64 `[queries]`, the index of each query's first key.
        cu_seq_len_k_end: int32 or int64 `[queries]`, the index after each query's last key.
        clean_logits: whether to write -inf outside each query's range. If False, those values are unspecified. Unlike
            DeepGEMM's, this option also works with `max_seqlen_k`.
        max_seqlen_k: if 0, column j of the result is key j. Otherwise the result has this many columns, which begin at
            each query's first key.

    Returns:
        The scores, float32 `[queries, tokens]` or `[queries, max_seqlen_k]`.
    """
    check_int("max_seqlen_k", max_seqlen_k, 0)
    max_len = None if max_seqlen_k == 0 else max_seqlen_k
    return packed_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_len, clean_logits)


@renaming(cache="kv_cache", page_table="block_table", max_len="max_context_len", fill="clean_logits")
def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Score each request's `next_n` queries against its paged fp8 keys, with `scores`.

    If the first two dimensions of `q` or `context_lens` cannot be viewed as one, as after `expand`, that tensor is
    copied first, which takes another launch.

    Args:
        q: `float8_e4m3fn` or `float8_e4m3fnuz` `[batch, next_n, heads, head_dim]`.
        kv_cache: uint8 `[pages, page_size, 1, head_dim + 4]`, or the same bytes in another shape that `store` takes.
        weights: float32 `[batch * next_n, heads]`, each head's weight in the sum.
        context_lens: int32 or int64 `[batch, next_n]`, how many positions each query may see.
        block_table: int32 or int64 `[batch, pages]`, the page table.
        schedule_meta: ignored. It may be None, or a tensor of any shape.
        max_context_len: how many positions the result has.
        clean_logits: whether to write -inf from each query's length onwards. If False, those values are unspecified.
            Unlike DeepGEMM's, this function accepts True.
        indices: int32 or int64 `[batch]`. It is a hint for DeepGEMM's schedule, and does not change the result.

    Returns:
        The scores, float32 `[batch * next_n, max_context_len]`.
    """
    return paged_logits(q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, indices)


@renaming(page_size="block_kv")
def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a placeholder for DeepGEMM's schedule, which `fp8_paged_mqa_logits` here does not need.

    **Never pass the result to DeepGEMM's own kernel.** This function compiles no kernel, so `precompile` refuses it.

    Args:
        context_lens: int32 or int64 `[batch, next_n]` or `[batch]`. The result is on its device.
        block_kv: the page size. It does not change the result.
        num_sms: how many multiprocessors the GPU has.
        indices: int32 or int64 `[batch]`. It does not change the result.

    Returns:
        Zeros in the shape of DeepGEMM's schedule, int32 `[num_sms + 1, 2]`.
    """
    return empty_schedule(context_lens, block_kv, num_sms, indices)


def get_num_sms() -> int:
    """Count the current GPU's multiprocessors. It raises an error if there is no GPU.

    Returns:
        The `num_sms` to pass to `get_paged_mqa_logits_metadata`.
    """
    return int(torch.cuda.get_device_properties().multi_processor_count)
