"""Drop-in replacements for vLLM 0.35's top-k kernels and its conversion of token positions to cache slots.

They have vLLM's names and parameters, and use the `"auto"` back end. Index inputs are int32 or int64.

The top-k functions make the same launches, and need the same scratch, as `sparse_pagetable.topk`. They take any k up
to 8,192, and float32, float16 or bfloat16 logits with any strides, which they never write to.

- They rank as vLLM does, not as `topk` does: NaN is highest, and -inf can be chosen. So a row always gives
  `min(length, k)` positions, followed by -1.
- Positions are in ascending order, and ties go to the lower position.
- An output must have exactly k columns, and may have any strides.
"""

from functools import partial
from typing import Any

import torch

from .._compact import lookup_compact_op
from .._engine_topk import engine_topk
from .._lookup import lookup, workspace_lookup_op
from .._runtime.checks import INDEX_DTYPES, check_bool, check_int, check_tensor
from .._runtime.compat import renaming
from .._runtime.sizes import ceil_div
from ._checks import check_given

__all__ = [
    "cooperative_topk",
    "persistent_topk",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "triton_convert_req_index_to_global_index",
]


def _first_rows(tensor: Any, count: int) -> Any:
    """vLLM's kernels leave any further rows alone. What is not a tensor passes, for the operation to refuse."""
    return tensor[:count] if isinstance(tensor, torch.Tensor) and tensor.ndim and tensor.shape[0] > count else tensor


def _flattened(lengths: Any, logits: Any) -> Any:
    """`[requests, next_n]` as a vector."""
    if not (isinstance(lengths, torch.Tensor) and lengths.ndim == 2):
        return lengths
    if isinstance(logits, torch.Tensor) and logits.ndim and lengths.numel() < logits.shape[0]:
        raise ValueError(f"lengths must have an entry for each of {logits.shape[0]} rows, got {list(lengths.shape)}")
    return lengths.flatten()


def _rows_to_rank(logits: torch.Tensor, num_rows: int, stride0: int, stride1: int) -> torch.Tensor:
    """The logits that vLLM's kernel would address."""
    described = isinstance(logits, torch.Tensor) and logits.stride() == (stride0, stride1)
    if described and isinstance(num_rows, int) and num_rows is not True and logits.shape[0] == num_rows:
        return logits
    check_tensor("logits", logits, ["rows", "positions"])
    check_int("num_rows", num_rows, 0, logits.shape[0])
    for name, given, own in zip(("stride0", "stride1"), (stride0, stride1), logits.stride(), strict=True):
        check_int(name, given)
        if given != own:
            raise ValueError(f"{name} must be that of logits, which is {own}, got {given}")
    return logits[:num_rows]


@renaming(scores="logits", starts="cu_seqlen_ks", lengths="cu_seqlen_ke", out="raw_topk_indices", k="topk_tokens")
def top_k_per_row_prefill(
    logits: torch.Tensor,
    cu_seqlen_ks: torch.Tensor,
    cu_seqlen_ke: torch.Tensor,
    raw_topk_indices: torch.Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Write the top k positions of each `logits[r, cu_seqlen_ks[r]:cu_seqlen_ke[r]]`, counted from its start.

    Args:
        logits: `[rows, positions]`, the scores to rank.
        cu_seqlen_ks: `[rows]`, each row's first column. One that is negative or past the end leaves the row empty.
        cu_seqlen_ke: `[rows]`, the column after each row's last.
        raw_topk_indices: `[rows, topk_tokens]`, int32, to hold the positions.
        num_rows: how many rows to rank. Later rows are neither read nor written.
        stride0: must equal `logits.stride(0)`.
        stride1: must equal `logits.stride(1)`.
        topk_tokens: k.
    """
    check_given(cu_seqlen_ks=cu_seqlen_ks, raw_topk_indices=raw_topk_indices)
    logits, out = _rows_to_rank(logits, num_rows, stride0, stride1), _first_rows(raw_topk_indices, num_rows)
    starts, ends = _first_rows(cu_seqlen_ks, num_rows), _first_rows(cu_seqlen_ke, num_rows)
    engine_topk(logits, topk_tokens, ends, starts=starts, lengths_are_ends=True, out=out)


@renaming(scores="logits", lengths="seq_lens", out="raw_topk_indices", k="topk_tokens")
def top_k_per_row_decode(
    logits: torch.Tensor,
    next_n: int,
    seq_lens: torch.Tensor,
    raw_topk_indices: torch.Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Write the top k positions of each row, where each request has `next_n` consecutive rows.

    Args:
        logits: `[requests * next_n, positions]`, the scores to rank.
        next_n: the number of queries of each request.
        seq_lens: `[requests, next_n]`, each row's length. Or `[requests]`, the length of each request's last row; each
            earlier row is then one shorter than the next.
        raw_topk_indices: `[requests * next_n, topk_tokens]`, int32, to hold the positions.
        num_rows: how many rows to rank. Later rows are neither read nor written.
        stride0: must equal `logits.stride(0)`.
        stride1: must equal `logits.stride(1)`.
        topk_tokens: k.
    """
    check_given(raw_topk_indices=raw_topk_indices)
    check_int("next_n", next_n, 1)
    logits, out = _rows_to_rank(logits, num_rows, stride0, stride1), _first_rows(raw_topk_indices, num_rows)
    if isinstance(seq_lens, torch.Tensor) and seq_lens.ndim == 2:
        seq_lens, next_n = _flattened(seq_lens, logits), 1
    engine_topk(logits, topk_tokens, _first_rows(seq_lens, ceil_div(num_rows, next_n)), next_n=next_n, out=out)


@renaming(scores="logits", out="output")
def cooperative_topk(
    logits: torch.Tensor, lengths: torch.Tensor, output: torch.Tensor, workspace: torch.Tensor, k: int, max_seq_len: int
) -> None:
    """Write the top k positions of each row.

    Args:
        logits: `[rows, positions]`, the scores to rank.
        lengths: `[rows]`, or `[requests, next_n]` with one entry for each row. How many positions each row has.
        output: `[rows, k]`, int32, to hold the positions.
        workspace: a tensor of any shape and dtype. It is ignored.
        k: how many positions to choose.
        max_seq_len: ignored, as it is by vLLM's kernel.
    """
    check_given(output=output)
    engine_topk(logits, k, _flattened(lengths, logits), out=output)


def persistent_topk(
    logits: torch.Tensor, lengths: torch.Tensor, output: torch.Tensor, workspace: torch.Tensor, k: int, max_seq_len: int
) -> None:
    """Write the top k positions of each row, ignoring those from `max_seq_len` on.

    Args:
        logits: `[rows, positions]`, the scores to rank.
        lengths: `[rows]`, or `[requests, next_n]` with one entry for each row. How many positions each row has.
        output: `[rows, k]`, int32, to hold the positions.
        workspace: a tensor of any shape and dtype. It is ignored.
        k: how many positions to choose.
        max_seq_len: longer lengths are cut to this.
    """
    check_int("max_seq_len", max_seq_len, 0)
    if isinstance(logits, torch.Tensor) and logits.ndim == 2 and logits.shape[1] > max_seq_len:
        logits = logits[:, :max_seq_len]
    cooperative_topk(logits, lengths, output, workspace, k, max_seq_len)


def _check_one_rank(dcp_size: int, dcp_rank: int, interleave: int, rank_stride: int | None) -> None:
    for name, given, wanted in ("dcp_size", dcp_size, 1), ("dcp_rank", dcp_rank, 0):
        if given != wanted:
            raise ValueError(f"{name} must be {wanted}, as context parallelism is not supported, got {given}")
    # With one rank, no value of these changes a slot.
    check_int("cp_kv_cache_interleave_size", interleave, 1)
    if rank_stride is not None:
        check_int("prefill_workspace_rank_stride", rank_stride, 0)


def _mapped_rows(req_id: torch.Tensor, idx_mapping: torch.Tensor) -> torch.Tensor:
    """`idx_mapping[req_id]`, or -1 for a request that it does not list."""
    check_tensor("req_id", req_id, ["queries"], dtypes=INDEX_DTYPES)
    check_tensor("idx_mapping", idx_mapping, ["requests"], dtypes=INDEX_DTYPES, device=req_id.device)
    # The mapping is a table of one row, with pages of 1.
    return lookup(idx_mapping[None], req_id[None])[0]


@renaming(
    rows="req_id",
    page_table="block_table",
    indices="token_indices",
    page_size="BLOCK_SIZE",
    page_stride="BLOCK_STRIDE_ROWS",
    workspace_requests="prefill_workspace_request_ids",
    workspace_starts="prefill_workspace_starts",
    **{"out[0]": "out", "out[1]": "valid_counts_out"},
)
def triton_convert_req_index_to_global_index(
    req_id: torch.Tensor,
    block_table: torch.Tensor,
    token_indices: torch.Tensor,
    BLOCK_SIZE: int = 64,
    BLOCK_STRIDE_ROWS: int | None = None,
    NUM_TOPK_TOKENS: int = 2048,
    BLOCK_N: int = 128,
    HAS_PREFILL_WORKSPACE: bool = False,
    prefill_workspace_request_ids: torch.Tensor | None = None,
    prefill_workspace_starts: torch.Tensor | None = None,
    prefill_workspace_rank_stride: int | None = None,
    dcp_size: int = 1,
    dcp_rank: int = 0,
    cp_kv_cache_interleave_size: int = 1,
    return_valid_counts: bool = False,
    out: torch.Tensor | None = None,
    valid_counts_out: torch.Tensor | None = None,
    idx_mapping: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Map token positions to cache slots, as `sparse_pagetable.lookup` does.

    Any k and any page size work. A position, request or page that is out of range gives -1. Context parallelism is not
    supported.

    Args:
        req_id: `[queries]`, each query's row of `block_table`.
        block_table: `[requests, pages]`, the page table.
        token_indices: `[queries, k]`, the positions to map.
        BLOCK_SIZE: `lookup`'s `page_size`.
        BLOCK_STRIDE_ROWS: `lookup`'s `page_stride`.
        NUM_TOPK_TOKENS: ignored.
        BLOCK_N: ignored.
        HAS_PREFILL_WORKSPACE: whether some requests' keys are in a contiguous workspace instead of the cache. If True,
            the next two tensors are required.
        prefill_workspace_request_ids: `[queries]` or longer. A query whose entry r is not negative maps position p to
            `prefill_workspace_starts[r] + p`. It reads no page, but p must still lie within the table's width.
        prefill_workspace_starts: `[workspace_requests]`, where each request's keys start in the workspace.
        prefill_workspace_rank_stride: has no effect, since there is only one rank.
        dcp_size: must be 1.
        dcp_rank: must be 0.
        cp_kv_cache_interleave_size: has no effect, since there is only one rank.
        return_valid_counts: whether to move each row's valid slots to the front and count them, as
            `sparse_pagetable.compact` does. This takes no extra launch.
        out: `[queries, k]`, int32, to hold the slots. Without `return_valid_counts`, it may be `token_indices` itself.
        valid_counts_out: `[queries]`, int32, to hold the counts. It is ignored without `return_valid_counts`.
        idx_mapping: `[batch]`. Query i then uses row `idx_mapping[req_id[i]]`, which takes an extra launch and an int32
            of scratch for each query. A negative entry gives a row of -1, whereas vLLM reads the table's first row.

    Returns:
        The slots, `[queries, k]` in int32. With `return_valid_counts`, also the counts, `[queries]` in int32.
    """
    ranks = dcp_size, dcp_rank, cp_kv_cache_interleave_size, prefill_workspace_rank_stride
    if ranks != (1, 0, 1, None):
        _check_one_rank(*ranks)
    check_bool("return_valid_counts", return_valid_counts)
    check_given(req_id=req_id)
    requests = starts = None
    if HAS_PREFILL_WORKSPACE is not False:
        check_bool("HAS_PREFILL_WORKSPACE", HAS_PREFILL_WORKSPACE)
        requests, starts = prefill_workspace_request_ids, prefill_workspace_starts
        check_given(prefill_workspace_request_ids=requests, prefill_workspace_starts=starts)
        if isinstance(req_id, torch.Tensor) and req_id.ndim:
            requests = _first_rows(requests, req_id.shape[0])
    rows = req_id if idx_mapping is None else _mapped_rows(req_id, idx_mapping)
    inputs = block_table, token_indices, rows, BLOCK_SIZE, BLOCK_STRIDE_ROWS, requests, starts
    if not return_valid_counts:
        return workspace_lookup_op(*inputs, out, "auto")
    outs = None
    if out is not None or valid_counts_out is not None:
        check_tensor("token_indices", token_indices, ["queries", "k"])
        new = partial(token_indices.new_empty, dtype=torch.int32)
        slots = new(token_indices.shape) if out is None else out
        outs = slots, new(len(token_indices)) if valid_counts_out is None else valid_counts_out
    return lookup_compact_op(*inputs, outs, "auto")
