"""How the programs of `scores` share themselves out, which no result shows."""

import pytest
import torch
import triton
import triton.language as tl

from nsa_index_cache._kernels.scores.schedule import Queries, Schedule, find_work
from nsa_index_cache._runtime.device_functions import Indices


@triton.jit
def _record_kernel(lengths_ptr, total, per_tile, tiles, programs, out_ptr, FILL: tl.constexpr):
    queries = Queries(0, 0, 0, 0, 0, 0, None, Indices(lengths_ptr, 1), total, per_tile, 1, 0, 0, False)
    work = find_work(queries, Schedule(tiles, programs, 8000, FILL), tl.arange(0, 128), 2)
    tl.store(out_ptr + 3 * tl.program_id(0), work.tile)
    tl.store(out_ptr + 3 * tl.program_id(0) + 1, work.split)
    tl.store(out_ptr + 3 * tl.program_id(0) + 2, work.splits)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter takes groups that a kernel nests")
@pytest.mark.parametrize(
    ("lengths", "per_tile", "fill", "shares"),
    [
        ([8000, 0, 2000, -5], 1, False, [8, 0, 2, 0]),
        ([1000, 2**31 - 1], 1, False, [1, 8]),
        ([4000, 4001, 4000, 2000], 2, False, [4, 6]),  # two drafts, then two requests
        ([8000, 0], 1, True, [32, 1]),
        ([0, 0, 0], 1, False, [0, 0, 1]),
    ],
)
def test_a_tile_gets_one_program_and_a_share_of_the_rest(lengths, per_tile, fill, shares):
    tiles, spare = len(shares), 66
    out = torch.empty(tiles + spare, 3, dtype=torch.int64)
    _record_kernel[(len(out),)](torch.tensor(lengths), len(lengths), per_tile, tiles, len(out), out, fill)
    counts = out[:, 0].bincount().tolist()
    in_order = [[tile, split, count] for tile, count in enumerate(counts) for split in range(count)]
    assert out.tolist() == in_order[::-1]  # the last queries start first
    assert counts == pytest.approx([1 + spare * share / sum(shares) for share in shares], abs=1)
