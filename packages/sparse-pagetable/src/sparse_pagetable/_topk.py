"""Choosing the top k positions of each row of scores, or their slots."""

from typing import Annotated

import torch

from ._checks import check_pages, check_per_query, check_row_limit
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, check_int, check_page_table, check_table_rows, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Free, Table
from ._runtime.plan import Result

MAX_TOP_K = 8192  # a program holds four times as many scores in registers, and its choices in shared memory

K = Annotated[int, Free()]


@operation()
def topk_op(scores: Table, k: K, starts: Batched | None, lengths: Batched | None) -> Result:
    check_tensor("scores", scores, ["queries", "positions"], dtypes=FLOAT_DTYPES)
    check_row_limit("scores", scores)
    check_int("k", k, 0, MAX_TOP_K)
    check_per_query("starts", starts, scores)
    check_per_query("lengths", lengths, scores)
    return Result("out", (scores.shape[0], k), torch.int32)


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Find the positions of the k largest scores in each row.

    The choice is exact, and the same in every run. Ties go to the lower position, and -0.0 equals 0.0. NaN and -inf are
    never chosen.

    Short rows take less time. They are fastest if `scores` is no wider than they need, because its width decides the
    launches. Two cases add launches, and both can apply to one call:

    - **More than 32,768 columns.** An extra launch keeps the k best of each chunk of 32,768 scores, or of 16,384 if
      there are few rows. This repeats until at most 32,768 are left. With k = 2,048, that is one extra launch for
      up to 262,144 columns, and at most two for up to 2 million. The call allocates 8 bytes of scratch for each score
      kept. With that k and many rows, this is an eighth to a quarter of the size of float32 scores.
    - **Many rows, with `starts` or `lengths`.** If there are more than 8,192 columns, and more than twice as many rows
      as the GPU has multiprocessors, an extra launch takes the rows of up to 8,192 scores with a smaller, faster tile.

    Args:
        scores: `[queries, positions]` in float32, float16 or bfloat16, with at most 2^30 columns.
        k: how many positions to choose, at most 8,192. It need not be a power of two, and may exceed a row's length.
        starts: `[queries]`, int32 or int64. Row i then ranks `scores[i, starts[i]:starts[i] + lengths[i]]`, and its
            positions count from `starts[i]`. A start that is negative or past the last column leaves the row empty.
        lengths: `[queries]`, int32 or int64. How many positions each query may see; by default, all to the end of the
            row. The other scores are ignored, and may hold anything.
        out: `[queries, k]`, int32, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The chosen positions in ascending order, `[queries, k]` in int32. A row with fewer than k is padded with -1.
    """
    return topk_op(scores, k, starts, lengths, out, backend)


@operation()
def topk_slots_op(
    scores: Table,
    k: K,
    page_table: Table,
    page_size: int,
    page_stride: int | None,
    cu_seqlens: Batched | None,
    rows: Batched | None,
    starts: Batched | None,
    lengths: Batched | None,
) -> Result:
    result: Result = topk_op.declaration.check(scores, k, starts, lengths)
    check_page_table(page_table, scores.device)
    check_pages(page_size, page_stride)
    check_table_rows("scores", scores.shape[0], page_table, cu_seqlens, rows)
    return result


def topk_slots(
    scores: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    *,
    page_size: int = 1,
    page_stride: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Find the cache slots of the k largest scores in each row.

    This fuses `topk` and `lookup`. It makes the same number of launches, and needs the same scratch, as `topk` alone.

    Args:
        scores: `[queries, positions]`, as in `topk`.
        k: as in `topk`.
        page_table: `[requests, pages]`, as in `lookup`.
        page_size: as in `lookup`.
        page_stride: as in `lookup`.
        cu_seqlens: `[requests + 1]`, as in `lookup`.
        rows: `[queries]`, as in `lookup`.
        starts: `[queries]`, as in `topk`.
        lengths: `[queries]`, as in `topk`.
        out: `[queries, k]`, int32, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The slots in order of position, `[queries, k]` in int32, with -1 wherever `topk` or `lookup` would give it.
    """
    return topk_slots_op(scores, k, page_table, page_size, page_stride, cu_seqlens, rows, starts, lengths, out, backend)
