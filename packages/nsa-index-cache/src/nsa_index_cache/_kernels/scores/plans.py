"""The launch behind `scores` and `packed_scores`."""

import torch

from ..._pages import KEY_DTYPES
from ..._runtime.checks import INT32_MAX
from ..._runtime.device_fp8 import fp8_format, multiplies_fp8
from ..._runtime.device_functions import free_width_matrix, indices_group, matrix
from ..._runtime.device_tables import PageTable, table_group
from ..._runtime.gpu import is_seen_aligned, runs_gluon
from ..._runtime.plan import Launch
from ..._runtime.sizes import ceil_div, maximum
from ..._scores import packed_scores_op, scores_op
from ..pages import IndexCache, cache_group
from ..tiles import HOPPER_DIM, SCORED_KEYS, for_hopper, scores_grid, scores_tile
from .keys import StridedKeys, operand_pointer, strided_keys
from .portable import index_scores_kernel
from .schedule import Queries, Schedule


def _suits_hopper(keys: torch.Tensor, pages: IndexCache | StridedKeys, q: torch.Tensor) -> bool:
    """Whether the Gluon kernel can take a call: it copies whole tiles of contiguous keys, 16 bytes at a time."""
    if not (runs_gluon(q.device) and q.dtype == torch.float8_e4m3fn and q.shape[2] == HOPPER_DIM and q.stride(2) == 1):
        return False
    if not all(map(is_seen_aligned, (q.data_ptr(), *q.stride()[:2], keys.data_ptr()))):
        return False
    if isinstance(pages, StridedKeys):
        return keys.stride() == (HOPPER_DIM, 1)
    whole_tiles = pages.PAGE_SIZE % SCORED_KEYS == 0 and is_seen_aligned(pages.PAGE_STRIDE)
    return whole_tiles and bool(pages.num_pages <= INT32_MAX)


def _launch(
    keys: torch.Tensor,
    pages: IndexCache | StridedKeys,
    q: torch.Tensor,
    weights: torch.Tensor,
    q_scales: torch.Tensor | None,
    ends: torch.Tensor,
    fill: bool,
    out: torch.Tensor,
    *,
    per_request: int,
    table: PageTable | None = None,
    per_row: int = 1,
    starts: torch.Tensor | None = None,
    relative: bool = True,
) -> Launch:
    """`per_request` is how many neighbouring queries are likely to have the same keys."""
    (total, heads, _), max_len = q.shape, out.shape[1]
    fp8 = fp8_format(q.dtype, q.device) if q.dtype in KEY_DTYPES else None
    operand_bytes = 1 if fp8 is not None and multiplies_fp8(fp8) else 2
    kernel, (tile, per_tile) = index_scores_kernel, scores_tile(q, per_request, operand_bytes, paged=table is not None)
    if _suits_hopper(keys, pages, q):
        from .hopper import hopper_scores_kernel

        kernel, tile = hopper_scores_kernel, for_hopper(tile)
    groups, tiles, programs = scores_grid(ceil_div(total, per_tile), tile, max_len, q.device)
    queries = Queries(
        ptr=operand_pointer(q),
        query_stride=q.stride(0),
        head_stride=q.stride(1),
        dim_stride=q.stride(2),
        weights=matrix(weights),
        scales=matrix(q_scales),
        starts=indices_group(starts),
        ends=indices_group(ends),
        total=total,
        per_tile=per_tile,
        per_row=per_row,
        HEADS=heads,
        FORMAT=fp8,
        ABSOLUTE=not relative,
    )
    return Launch(
        kernel,
        groups * programs,
        cache=pages,
        table=table,
        queries=queries,
        schedule=Schedule(tiles, programs, max_len, fill),
        out=free_width_matrix(out),
        TILE=tile,
        maxnreg=tile.registers,
    )


@scores_op.plan
def plan_scores(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    q_scales: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    queries_per_row: int,
    fill: bool,
    out: torch.Tensor,
) -> Launch:
    pages = cache_group(cache, q.shape[2]) if cache.dtype == torch.uint8 else strided_keys(cache)
    table, per_request = table_group(page_table, cu_seqlens, rows), queries_per_row
    if cu_seqlens is not None or rows is not None:
        per_request = ceil_div(q.shape[0], maximum(table.height if cu_seqlens is None else table.num_requests, 1))
    return _launch(
        cache,
        pages,
        q,
        weights,
        q_scales,
        lengths,
        fill,
        out,
        per_request=per_request,
        table=table,
        per_row=queries_per_row,
    )


@packed_scores_op.plan
def plan_packed_scores(
    keys: torch.Tensor,
    scales: torch.Tensor | None,
    q: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    q_scales: torch.Tensor | None,
    fill: bool,
    relative: bool,
    out: torch.Tensor,
) -> Launch:
    pages = strided_keys(keys, scales)
    return _launch(
        keys, pages, q, weights, q_scales, ends, fill, out, per_request=q.shape[0], starts=starts, relative=relative
    )
