"""The launch behind `scores`."""

import torch
import triton.language as tl

from ..._runtime.checks import INT32_MAX
from ..._runtime.device_fp8 import fp8_format, multiplies_fp8
from ..._runtime.device_functions import FreeWidthMatrix, indices_group, matrix
from ..._runtime.device_tables import table_group
from ..._runtime.gpu import is_seen_aligned, runs_gluon
from ..._runtime.plan import Launch, pointer
from ..._runtime.sizes import ceil_div
from ..._scores import scores_op
from ..pages import IndexCache, cache_group
from ..tiles import HOPPER_DIM, SCORED_KEYS, for_hopper, scores_grid, scores_tile
from .portable import index_scores_kernel
from .schedule import Queries, Schedule


def _suits_hopper(cache: torch.Tensor, pages: IndexCache, q: torch.Tensor) -> bool:
    """Whether the Gluon kernel can take a call: it copies whole tiles of a page, 16 bytes at a time."""
    if not (runs_gluon(q.device) and q.dtype == torch.float8_e4m3fn and q.shape[2] == HOPPER_DIM and q.stride(2) == 1):
        return False
    starts = (q.data_ptr(), *q.stride()[:2], cache.data_ptr(), pages.PAGE_STRIDE)
    return (
        pages.PAGE_SIZE % SCORED_KEYS == 0 and all(map(is_seen_aligned, starts)) and bool(pages.num_pages <= INT32_MAX)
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
    fill: bool,
    out: torch.Tensor,
) -> Launch:
    (total, heads, head_dim), max_len, fp8 = q.shape, out.shape[1], fp8_format(q.dtype, q.device)
    requests = page_table.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    tile, per_tile = scores_tile(q, requests, operand_bytes=1 if multiplies_fp8(fp8) else 2)
    kernel, pages = index_scores_kernel, cache_group(cache, head_dim)
    if _suits_hopper(cache, pages, q):
        from .hopper import hopper_scores_kernel

        kernel, tile = hopper_scores_kernel, for_hopper(tile)
    groups, tiles, programs = scores_grid(ceil_div(total, per_tile), tile, max_len, q.device)
    queries = Queries(
        ptr=pointer(q, tl.uint8),
        query_stride=q.stride(0),
        head_stride=q.stride(1),
        dim_stride=q.stride(2),
        weights=matrix(weights),
        scales=matrix(q_scales),
        lengths=indices_group(lengths),
        total=total,
        per_tile=per_tile,
        HEADS=heads,
        FORMAT=fp8,
    )
    return Launch(
        kernel,
        groups * programs,
        cache=pages,
        table=table_group(page_table, cu_seqlens, rows),
        queries=queries,
        schedule=Schedule(tiles, programs, max_len, fill),
        out=FreeWidthMatrix(out, *out.stride()),
        TILE=tile,
        maxnreg=tile.registers,
    )
