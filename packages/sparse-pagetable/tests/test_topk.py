"""`topk`, `topk_slots` and the engines' ranking, against a sort in Python."""

import math

import pytest
import torch

import sparse_pagetable
from sparse_pagetable._engine_topk import engine_topk
from testkit.buffers import Footprint, with_peak_memory

INF, NAN = math.inf, math.nan


def best_one_by_one(row, k, length=None):
    eligible = [(-score, p) for p, score in enumerate(row.tolist()[:length]) if score > -INF]
    chosen = sorted(p for _, p in sorted(eligible)[:k])
    return chosen + [-1] * (k - len(chosen))


def engines_best_one_by_one(row, k):
    ranked = sorted((0, 0, p) if math.isnan(score) else (1, -score, p) for p, score in enumerate(row.tolist()))
    chosen = sorted(p for _, _, p in ranked[:k])
    return chosen + [-1] * (k - len(chosen))


def one_of(values, width):
    return torch.tensor(values)[torch.randint(len(values), (width,))]


def awkward_rows(width, dtype=torch.float32):
    gaussian, info = torch.randn(width), torch.finfo(dtype)
    rows = [
        gaussian,
        gaussian.sort().values,
        gaussian.sort(descending=True).values,
        torch.full((width,), -2.5),
        (gaussian * 20).exp(),
        gaussian.relu().round(),
        1 + torch.randint(-20, 20, (width,)) * info.eps / 2,
        torch.randint(-9, 9, (width,)) * (info.tiny * info.eps),  # subnormals
        torch.where(torch.rand(width) < 0.6, 1.0, 1 + gaussian / 8),  # a crowded bin, and others beside it
        one_of([0.0, -0.0], width),
        one_of([INF, -INF, NAN, -NAN, info.max, info.min, 1.0], width),
        torch.where(torch.rand(width) < 20 / width, info.min, one_of([NAN, -INF], width)),
        one_of([NAN, -INF], width),
    ]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize(
    ("scores", "k", "expected"),
    [
        ([1, 5, 3, 5, 4], 3, [1, 3, 4]),
        ([2, 7, 2, 2, 2], 3, [0, 1, 2]),
        ([-0.0, 0.0, -0.0, -1], 2, [0, 1]),
        ([NAN, -INF, INF, -3], 3, [2, 3, -1]),
        ([3, 1], 5, [0, 1, -1, -1, -1]),
        ([], 2, [-1, -1]),
        ([1], 0, []),
    ],
)
def test_small_cases(scores, k, expected, backend, place):
    positions = sparse_pagetable.topk(place(torch.tensor([scores], dtype=torch.float32)), k, backend=backend)
    assert (positions.dtype, positions.tolist()) == (torch.int32, [expected])


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (301, 100, torch.float32),
        (1999, 128, torch.float16),
        (2603, 65, torch.bfloat16),
        (20001, 2051, torch.float32),
        (40001, 999, torch.bfloat16),
    ],
    ids=str,
)
def test_awkward_rows(width, k, dtype, backend, place):
    scores = awkward_rows(width, dtype)
    positions = sparse_pagetable.topk(place(scores), k, backend=backend)
    assert positions.tolist() == [best_one_by_one(row, k) for row in scores]


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [(301, 100, torch.float32), (301, 290, torch.float16), (50, 64, torch.float32), (32790, 999, torch.bfloat16)],
    ids=str,
)
def test_engines_rank_nan_highest_and_may_choose_negative_infinity(width, k, dtype, backend, place):
    mostly_masked = torch.where(torch.rand(1, width) < 20 / width, torch.randn(width), -INF).to(dtype)
    scores = torch.cat([awkward_rows(width, dtype), mostly_masked])
    positions = engine_topk(place(scores), k, place(torch.full((len(scores),), width - 3)), backend=backend)
    assert positions.tolist() == [engines_best_one_by_one(row[:-3], k) for row in scores]


@pytest.mark.parametrize(
    ("start", "length", "expected"),
    [(3, 3, [1, 2]), (2, 3, [0, 2]), (3, None, [1, 2]), (5, 9, [0, -1]), (6, 3, [-1, -1]), (-1, 3, [-1, -1])],
)
def test_positions_count_from_the_start(start, length, expected, backend, place):
    scores, starts = place(torch.tensor([[9.0, 8, 7, 1, 3, 2]])), place(torch.tensor([start]))
    lengths = None if length is None else place(torch.tensor([length]))
    assert sparse_pagetable.topk(scores, 2, starts=starts, lengths=lengths, backend=backend).tolist() == [expected]


def test_starts_hold_in_every_tile_and_round(backend, place):
    spans = [(1, 127), (30001, 8193), (7, 16385), (5, 32770), (1003, 2**31 - 1), (39990, 99)]
    scores, (starts, lengths) = torch.randn(len(spans), 40000), torch.tensor(spans).T
    positions = sparse_pagetable.topk(place(scores), 33, starts=place(starts), lengths=place(lengths), backend=backend)
    assert positions.tolist() == [best_one_by_one(row[s:], 33, n) for row, (s, n) in zip(scores, spans, strict=True)]


@pytest.mark.parametrize(("width", "most", "best"), [(2048, 0.99, [1.0, 1.3]), (32768, 1.749, [1.75, 1.83])])
def test_the_best_are_a_whole_bin_beside_a_crowded_one(width, most, best, backend, place):
    scores = torch.tensor([[most] * (width - 2) + best])
    assert sparse_pagetable.topk(place(scores), 2, backend=backend).tolist() == [[width - 2, width - 1]]


def test_scores_past_a_length_are_ignored_by_every_tile_and_round(backend, place):
    lengths = [-3, 0, 1, 127, 2049, 8192, 8193, 16384, 16385, 32768, 32770, 2**31 - 1]
    scores = torch.arange(33000.0).repeat(len(lengths), 1)  # the best are those just past the length
    positions = sparse_pagetable.topk(place(scores), 3, lengths=place(torch.tensor(lengths)), backend=backend)
    assert positions.tolist() == [best_one_by_one(scores[0], 3, max(length, 0)) for length in lengths]


@pytest.mark.parametrize("k", [4096, 8192])
def test_a_million_scores(k, backend, device):
    scores = torch.randn(1, 1_000_003).round(decimals=3)
    assert sparse_pagetable.topk(scores.to(device), k, backend=backend).tolist() == [best_one_by_one(scores[0], k)]


def test_rows_of_one_call_take_different_numbers_of_rounds(backend, place):
    scores, lengths = torch.randn(3, 170000), [170000, 70000, 9000]
    positions = sparse_pagetable.topk(place(scores), 8192, lengths=place(torch.tensor(lengths)), backend=backend)
    assert positions.tolist() == [best_one_by_one(row, 8192, n) for row, n in zip(scores, lengths, strict=True)]


@pytest.mark.parametrize("share", [1.0, 0.02])
def test_strided_rows_with_many_or_few_eligible_scores_take_two_rounds(share, backend, place):
    scores = torch.where(torch.rand(2, 170000) < share, torch.randn(2, 170000), -INF)
    positions = sparse_pagetable.topk(place(scores.T).T, 8192, backend=backend)
    assert positions.tolist() == [best_one_by_one(row, 8192) for row in scores]


@pytest.mark.parametrize("batch", [{}, {"rows": [2, -1, 0]}, {"cu_seqlens": [0, 0, 2]}], ids=str)
def test_slots_are_those_that_lookup_gives(batch, backend, place):
    scores, lengths = place(torch.randn(3, 700)), place(torch.tensor([700, 30, 650]))
    table = place(torch.randint(-1, 99, (3, 40)))  # which ends before the scores do
    options = {"page_size": 16, "page_stride": 20} | {name: place(torch.tensor(each)) for name, each in batch.items()}
    positions = torch.tensor([best_one_by_one(row, 50, n) for row, n in zip(scores, lengths.tolist(), strict=True)])
    slots = sparse_pagetable.topk_slots(scores, 50, table, lengths=lengths, **options, backend=backend)
    assert torch.equal(slots, sparse_pagetable.lookup(table, place(positions), **options, backend="torch"))


@pytest.mark.parametrize(
    ("width", "k", "message"),
    [(9, 8193, "k must be at most 8192"), (9, -1, "k must be at least 0"), (2**30 + 1, 1, "rows of at most")],
)
def test_limits(width, k, message, backend, device):
    with pytest.raises(ValueError, match=message):
        sparse_pagetable.topk(torch.zeros(1, 1, device=device).expand(1, width), k, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 200, 512, 1000, 2048, 2051, 4096, 8192])
@pytest.mark.parametrize(("width", "dtype"), [(32768, torch.float32), (131075, torch.bfloat16), (2**20, torch.float32)])
def test_full_sizes_are_exact_and_repeat(width, dtype, k, device):
    scores = awkward_rows(width, dtype).to(device).repeat(2**21 // width, 1)
    lengths = torch.randint(width * 2, (len(scores),), device=device)
    expected = sparse_pagetable.reference.topk(scores, k, lengths=lengths)
    for _ in range(5):
        assert torch.equal(sparse_pagetable.topk(scores, k, lengths=lengths), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 512, 2048, 8192])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8192, 32768, 2**18 + 3])
@pytest.mark.parametrize("function", [sparse_pagetable.topk, engine_topk])
def test_full_sizes_with_starts_and_any_nan(function, width, dtype, k, device):
    any_bits = torch.randint(256, (2, width * dtype.itemsize), dtype=torch.uint8).view(dtype)
    scores = torch.cat([awkward_rows(width, dtype), any_bits]).repeat(3, 1)
    spans = {"starts": torch.randint(width // 8, (len(scores),)), "lengths": torch.randint(2 * width, (len(scores),))}
    expected = function(scores, k, **spans, backend="torch")
    spans = {name: each.to(device) for name, each in spans.items()}
    for backend in ("triton", "torch"):
        assert torch.equal(function(scores.to(device), k, **spans, backend=backend).cpu(), expected)


@pytest.mark.parametrize("width", [8200, pytest.param(70000, marks=pytest.mark.gpu)])
def test_many_rows_are_shared_out_between_two_tiles_by_length(width, device):
    lengths = torch.tensor([0, 1, 9, 100, 8191, 8192, 8193, width, 3]).repeat(40 if device.type == "cuda" else 1)
    scores, lengths = torch.randn(len(lengths), width, device=device), lengths.to(device)
    chosen = sparse_pagetable.topk(scores, 64, lengths=lengths, backend="triton")
    assert torch.equal(chosen, sparse_pagetable.reference.topk(scores, 64, lengths=lengths))


def test_among_many_rows_a_program_takes_several_chunks(device):
    lengths = torch.tensor([5 * 32768 + 9, 40001] + [3] * (140 if device.type == "cuda" else 4), device=device)
    scores = torch.randn(len(lengths), 170000, device=device)
    chosen = sparse_pagetable.topk(scores, 2048, lengths=lengths, backend="triton")
    assert torch.equal(chosen, sparse_pagetable.reference.topk(scores, 2048, lengths=lengths))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "width", "k"), [(70000, 2049, 5), (8, 2**20, 2048), (500, 32832, 2048)])
@pytest.mark.allocator
def test_scratch_is_a_fraction_of_the_scores(queries, width, k, device):
    scores, out = torch.randn(queries, width, device=device), torch.empty(queries, k, dtype=torch.int32, device=device)
    _, peak = with_peak_memory(lambda: sparse_pagetable.topk(scores, k, out=out))
    assert peak <= scores.nbytes / 6
    assert torch.equal(scores.gather(1, out.long()).sort(descending=True).values, scores.topk(k).values)


def test_the_references_work_follows_the_lengths():
    scores, lengths = torch.randn(8, 163840), torch.full((8,), 100)
    with Footprint() as seen:
        sparse_pagetable.reference.topk(scores, 16, lengths=lengths)
    assert seen.largest <= 8 * 100
