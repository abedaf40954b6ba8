"""DeepGEMM's names for `packed_scores` and `scores`, in the form that SGLang calls, on the `auto` back end.

Results are float32 slices whose rows are a multiple of 1,024 bytes apart.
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
    """Score each query's range of unpaged keys. Other columns are -inf with `clean_logits`, and else unspecified.

    The result has a column for each key or, given `max_seqlen_k`, that many columns from each query's start.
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
    """Return `[batch * next_n, max_context_len]` for `q` `[batch, next_n, heads, head_dim]`.

    `context_lens` `[batch, next_n]` has each query's length. Later columns are -inf with `clean_logits`, and else
    unspecified. `schedule_meta` and `indices` do not bear on the result.
    """
    return paged_logits(q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, indices)


@renaming(page_size="block_kv")
def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Return int32 zeros `[num_sms + 1, 2]`, for `fp8_paged_mqa_logits` here. DeepGEMM's own cannot use them."""
    return empty_schedule(context_lens, block_kv, num_sms, indices)


def get_num_sms() -> int:
    """The current GPU's multiprocessors, which callers pass to `get_paged_mqa_logits_metadata`."""
    return int(torch.cuda.get_device_properties().multi_processor_count)
