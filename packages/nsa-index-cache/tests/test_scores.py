"""`scores` and `packed_scores`, against a float64 formula on unpaged keys."""

from types import SimpleNamespace

import pytest
import torch

import nsa_index_cache
from nsa_index_cache._kernels import tiles
from testkit.buffers import Footprint, spread_past_int32
from testkit.runtime import forget_plans

pytestmark = pytest.mark.usefixtures("each_kernel")

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _share_out_even_small_calls_by_length(monkeypatch):
    """The shared rules and the property tests cover the even shares that such calls usually get."""
    monkeypatch.setattr(tiles, "EVEN_SPLIT_KEYS", 0)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def paged(place):
    def make(contexts, queries, heads=4, head_dim=128, page_size=16, dtype=FP8):
        """Requests on shuffled pages, in a cache whose other bytes are NaN as keys and as scales."""
        width = max(contexts) // page_size + 1
        table = torch.randperm(len(contexts) * width).view(-1, width)
        cache = nsa_index_cache.allocate(table.numel(), page_size=page_size, head_dim=head_dim).fill_(0xFF)
        keys, scales = ([torch.randn(n, *row) for n in contexts] for row in ([head_dim], []))
        keys = [each.to(dtype) for each in keys]
        for pages, *stored in zip(table, keys, scales, strict=True):
            position = torch.arange(len(stored[0]))
            slots = pages[position // page_size] * page_size + position % page_size
            nsa_index_cache.store(cache, slots, *stored, head_dim=head_dim, backend="torch")
        q, weights = torch.randn(queries, heads, head_dim).to(dtype), torch.randn(queries, heads)
        given = place(cache, contiguous_rows=True), place(table), place(q), place(weights)
        return SimpleNamespace(given=given, keys=keys, scales=scales, q=q, weights=weights)

    return make


def assert_scored(scores, case, rows, lengths, rest=-torch.inf):
    for query, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        q, weights = case.q[query].double(), case.weights[query].double()
        keys, scales = case.keys[row][:length].double(), case.scales[row][:length].double()
        expected = weights @ (q @ keys.T).relu() * scales
        # fp8 matrix units keep about 14 bits of a sum.
        bound = weights.abs() @ (q.abs() @ keys.abs().T) * scales.abs() * (2**-12 if scores.is_cuda else 2**-20)
        assert ((scores[query, :length].cpu() - expected).abs() <= bound).all()
        assert (scores[query, length:] == rest).all()


def test_one_score(backend, device):
    cache, keys = nsa_index_cache.allocate(2, device=device), torch.ones(1, 128, device=device).to(FP8)
    nsa_index_cache.store(cache, torch.tensor([65], device=device), keys, torch.tensor([2.0], device=device))
    q = torch.tensor([1.0, -1.0, 0.5], device=device)[None, :, None].expand(1, 3, 128).to(FP8)
    table, weights, lengths = (torch.tensor(each, device=device) for each in ([[1]], [[3.0, 5.0, -1.0]], [2]))
    scores = nsa_index_cache.scores(cache, table, q, weights, lengths, max_len=3, backend=backend)
    assert scores.tolist() == [[0, 2 * (3 * 128 - 64), -torch.inf]]
    halved = nsa_index_cache.scores(cache, table, q, weights, lengths, q_scales=weights * 0 + 0.5, backend=backend)
    assert (halved.shape, halved[0, 1].item()) == ((1, 64), 3 * 128 - 64)


@pytest.mark.parametrize(
    ("heads", "head_dim", "page_size", "dtype"),
    [
        (64, 128, 64, FP8),
        (20, 128, 128, FP8),
        (1, 4, 1, FP8),
        (20, 80, 48, torch.float8_e4m3fnuz),
        (128, 256, 128, FP8),
        (0, 32, 16, FP8),
    ],
    ids=str,
)
def test_decode(heads, head_dim, page_size, dtype, paged, backend, place):
    lengths = [600, 0, 65]
    case = paged(lengths, 3, heads, head_dim, page_size, dtype)
    scores = nsa_index_cache.scores(*case.given, place(torch.tensor(lengths)), backend=backend)
    assert_scored(scores, case, range(3), lengths)


@pytest.mark.parametrize("by", ["cu_seqlens", "rows"])
@pytest.mark.parametrize("counts", [[2, 2, 2], [3, 3, 3], [9, 0, 1]], ids=["draft 2", "draft 3", "prefill and decode"])
def test_several_queries_for_a_request_and_no_fill(counts, by, paged, backend, place):
    contexts, counts = [300, 70, 64], torch.tensor(counts)
    rows = torch.arange(3).repeat_interleave(counts)
    lengths = [
        length for end, n in zip(contexts, counts.tolist(), strict=True) for length in range(end + 1 - n, end + 1)
    ]
    case, out = paged(contexts, len(rows), page_size=64), place(torch.full((len(rows), 320), 7.0))
    batch = {by: place(rows if by == "rows" else torch.nn.functional.pad(counts.cumsum(0), (1, 0)))}
    nsa_index_cache.scores(*case.given, place(torch.tensor(lengths)), **batch, fill=False, out=out, backend=backend)
    assert_scored(out, case, rows, lengths, rest=7.0)


@pytest.mark.parametrize(("per_row", "heads"), [(2, 4), (3, 128), (5, 4)])
def test_queries_per_row(per_row, heads, paged, backend, place):
    rows = torch.arange(3 * per_row - 1) // per_row  # the last row has one query fewer
    case, lengths = paged([200] * 3, len(rows), heads, page_size=64), torch.randint(201, rows.shape)
    scores = nsa_index_cache.scores(*case.given, place(lengths), queries_per_row=per_row, backend=backend)
    assert_scored(scores, case, rows, lengths)


@pytest.mark.parametrize(
    ("dtype", "page", "layout"), [(torch.bfloat16, (64, 128), "contiguous"), (torch.float16, (5, 1, 7), "transposed")]
)
def test_unquantized_keys(dtype, page, layout, backend, place):
    lengths, table = [3 * page[0], page[0] + 1], torch.tensor([[4, 0, 2], [1, 3, -1]])
    cache, q, weights = torch.randn(5, *page).to(dtype), torch.randn(2, 4, page[-1]).to(dtype), torch.randn(2, 4)
    cache[3, 1:] = torch.nan
    case = SimpleNamespace(
        keys=cache[table].view(2, -1, page[-1]), scales=torch.ones(2, lengths[0]), q=q, weights=weights
    )
    given = place(cache, layout), *map(place, (table, q, weights, torch.tensor(lengths)))
    assert_scored(nsa_index_cache.scores(*given, backend=backend), case, range(2), lengths)


@pytest.mark.large
def test_unquantized_page_whose_offset_passes_int32(device):
    cache = spread_past_int32(torch.arange(4.0).half().view(4, 1, 1), 0, device)
    table, q = torch.tensor([[3, 1]], dtype=torch.int32, device=device), cache.new_ones(1, 1, 1)
    assert nsa_index_cache.scores(cache, table, q, q[0].float(), table[:, 0], backend="triton").tolist() == [[3, 1]]


@pytest.mark.parametrize("page_size", [4, 64])
def test_padding_within_a_length_is_written_even_without_fill(page_size, paged, backend, place):
    case = paged([4 * page_size - 1], 3, page_size=page_size)
    cache, table, q, weights = case.given
    table[0, 1], table[0, 3] = -1, len(cache)
    lengths, rows = place(torch.tensor([9 * page_size, page_size, page_size])), place(torch.tensor([0, -1, 1]))
    options = {"max_len": 5 * page_size, "fill": False, "out": place(torch.zeros(3, 5 * page_size))}
    scores = nsa_index_cache.scores(cache, table, q, weights, lengths, rows=rows, **options, backend=backend)
    assert not scores.isnan().any()
    share_of_page = (scores == -torch.inf).view(3, 5, page_size).float().mean(2)
    assert share_of_page.tolist() == [[0, 1, 0, 1, 1], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]]


@pytest.mark.parametrize("requests", [1, 3, 130])
def test_uneven_requests_are_scored_and_filled_whole(requests, paged, backend, place):
    """More than 128 tiles of queries are scheduled in groups."""
    lengths = torch.randint(9, (requests,)).index_fill(0, torch.tensor([requests // 2]), 1500)
    case, rows = paged([1500], requests, page_size=64), place(torch.zeros(requests, dtype=torch.int32))
    cache, table, q, weights = case.given
    scores = nsa_index_cache.scores(cache, table.expand(requests, -1), q, weights, place(lengths), backend=backend)
    assert_scored(scores, case, rows.tolist(), lengths.tolist())


def test_hostile_lengths_count_as_none_or_all(paged, backend, place):
    case, lengths = paged([703] * 4, 4, page_size=64), place(torch.tensor([-(2**63), 2**63 - 1, -1, 2**32 + 5]))
    scores = nsa_index_cache.scores(*case.given, lengths, max_len=703, backend=backend)
    assert_scored(scores, case, range(4), [0, 703, 0, 703])


def test_nan_stays_with_its_key_or_query(paged, backend, place):
    case = paged([6], 3, page_size=64)
    case.given[2].view(torch.uint8)[1, 0, 0] = 0x7F
    lengths, cu_seqlens = place(torch.tensor([6, 2, 7])), place(torch.tensor([0, 3]))
    scores = nsa_index_cache.scores(*case.given, lengths, cu_seqlens=cu_seqlens, backend=backend)
    assert scores.isnan().nonzero().tolist() == [[1, 0], [1, 1], [2, 6]]


@pytest.mark.parametrize(
    ("queries", "heads", "head_dim", "options", "message"),
    [
        (1, 129, 32, {}, "at most 128 heads of at most 256"),
        (1, 1, 260, {}, "at most 128 heads of at most 256"),
        (1, 1, 32, {"max_len": 2**30 + 1}, "max_len must be at most"),
        (2, 1, 32, {}, "without rows or cu_seqlens, q must"),
        (3, 1, 32, {"queries_per_row": 2}, "q must have at most 2 queries for each of page_table's 1 rows, got 3"),
        (1, 1, 32, {"queries_per_row": 0}, "queries_per_row must be at least 1"),
        (1, 1, 32, {"queries_per_row": 2, "rows": torch.tensor([0])}, "queries_per_row must be 1 with rows"),
    ],
)
def test_refusals(queries, heads, head_dim, options, message, paged, backend, place):
    case = paged([3], queries, heads, head_dim)
    with pytest.raises(ValueError, match=message):
        nsa_index_cache.scores(*case.given, place(torch.ones(queries).int()), **options, backend=backend)


@pytest.mark.parametrize(
    ("shape", "dtype", "q_dtype", "error", "message"),
    [
        ((1, 2, 8), torch.bfloat16, torch.float16, TypeError, "q must be torch.bfloat16, got torch.float16"),
        ((1, 2, 12), torch.uint8, torch.bfloat16, TypeError, "q must be torch.float8_e4m3fn or"),
        ((1, 2, 8), FP8, FP8, TypeError, "cache must be torch.uint8 or"),
        ((1, 2, 12), torch.float16, torch.float16, ValueError, r"cache must have shape \[pages, page_size, 8\]"),
        ((1, 0, 8), torch.float16, torch.float16, ValueError, "cache must have pages of 1 to"),
    ],
)
def test_a_cache_must_suit_the_queries(shape, dtype, q_dtype, error, message):
    cache, q, table = torch.zeros(shape, dtype=dtype), torch.zeros(1, 1, 8, dtype=q_dtype), torch.tensor([[0]])
    with pytest.raises(error, match=message):
        nsa_index_cache.scores(cache, table, q, torch.ones(1, 1), table[0])


@pytest.fixture
def packed(place):
    def make(tokens, starts, ends, heads=4, head_dim=128, dtype=FP8):
        keys, scales = torch.randn(tokens, head_dim).to(dtype), torch.randn(tokens) if dtype.itemsize == 1 else None
        q, weights = torch.randn(len(starts), heads, head_dim).to(dtype), torch.randn(len(starts), heads)
        tensors = keys, scales, q, weights, torch.tensor(starts), torch.tensor(ends)
        given = [each if each is None else place(each) for each in tensors]
        scales = torch.ones(tokens) if scales is None else scales
        keys, scales = ({start: each[start:] for start in starts} for each in (keys, scales))
        return SimpleNamespace(given=given, keys=keys, scales=scales, q=q, weights=weights)

    return make


@pytest.mark.parametrize(("relative", "fill"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype"), [(64, 128, FP8), (3, 20, torch.float8_e4m3fnuz), (4, 128, torch.bfloat16)], ids=str
)
def test_packed_requests(heads, head_dim, dtype, relative, fill, packed, backend, place):
    """They start and end anywhere within the tiles of keys and of queries."""
    starts, ends = [0] * 5 + [67] * 2 + [70, 70, 333], [63, 64, 65, 66, 67, 67, 70, 332, 333, 333]
    case, out = packed(333, starts, ends, heads, head_dim, dtype), place(torch.full((10, 333), 7.0))
    nsa_index_cache.packed_scores(*case.given, fill=fill, relative=relative, out=out, backend=backend)
    if not relative:
        out = torch.stack([row.roll(-start) for row, start in zip(out, starts, strict=True)])
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    assert_scored(out, case, starts, lengths, rest=-torch.inf if fill else 7.0)


@pytest.mark.parametrize(
    ("start", "end", "relative", "absolute"),
    [
        (2, 4, "23....", "..23.."),
        (3, 6, "34-...", "...34-"),  # past the last key
        (1, 2**63 - 1, "1234--", ".1234-"),
        (5, 7, "--....", ".....-"),
        (2**32 + 1, 2**32 + 3, "--....", "......"),
        (2**63 - 2, 2**63 - 1, "-.....", "......"),
        (-1, 2, "---...", "--...."),
        (1 - 2**32, 2, "------", "--...."),
        (3, 1, "......", "......"),
        (1, -(2**63), "......", "......"),
    ],
)
def test_packed_padding_within_a_range_is_written_even_without_fill(start, end, relative, absolute, backend, place):
    """A digit is that key's score, a dash is -inf, and a dot is unwritten."""
    ones = torch.eye(1, 128).expand(5, 128).to(FP8)
    tensors = ones, torch.arange(5.0), ones[None, :1], torch.ones(1, 1), torch.tensor([start]), torch.tensor([end])
    for is_relative, expected in ((True, relative), (False, absolute)):
        options = {"max_len": 6, "fill": False, "relative": is_relative, "out": place(torch.full((1, 6), 7.0))}
        out = nsa_index_cache.packed_scores(*map(place, tensors), **options, backend=backend)
        assert out[0].tolist() == [float({".": 7, "-": "-inf"}.get(each, each)) for each in expected]


def test_packed_nan_shows_only_to_the_queries_that_see_it(packed, backend):
    case = packed(9, [0, 0, 3, 4], [3, 4, 9, 9])
    case.given[0].view(torch.uint8)[3, 0] = 0x7F
    scores = nsa_index_cache.packed_scores(*case.given, relative=False, backend=backend)
    assert scores.isnan().nonzero().tolist() == [[1, 3], [2, 3]]


@pytest.mark.parametrize(
    ("dtype", "changed", "value", "error", "message"),
    [
        (FP8, 1, None, TypeError, "scales must be a torch.Tensor, got NoneType"),
        (FP8, 1, torch.ones(3), ValueError, r"scales must have shape \[4\]"),
        (torch.float16, 1, torch.ones(4), TypeError, "scales must be None for keys of torch.float16"),
        (torch.float16, 2, torch.ones(1, 4, 128).to(FP8), TypeError, "q must be torch.float16"),
        (FP8, 2, torch.ones(1, 4, 64).to(FP8), ValueError, r"q must have shape \[queries, heads, 128\]"),
    ],
)
def test_packed_refusals(dtype, changed, value, error, message, packed, place):
    given = packed(4, [0], [4], dtype=dtype).given
    given[changed] = value if value is None else place(value)
    with pytest.raises(error, match=message):
        nsa_index_cache.packed_scores(*given)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dtype"), [(64, FP8), (32, FP8), (128, FP8), (64, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("each", [1, 37])
def test_packed_full_sizes(each, heads, dtype, packed):
    totals = [0, 32768, 37767, 37898, 47897]
    starts = [start for start in totals[:-1] for _ in range(each)]
    ends = [end for total in totals[1:] for end in range(total + 1 - each, total + 1)]
    case = packed(totals[-1], starts, ends, heads, dtype=dtype)
    scores = nsa_index_cache.packed_scores(*case.given)
    assert_scored(scores, case, starts, [end - start for start, end in zip(starts, ends, strict=True)])
    rolled = torch.stack([row.roll(start) for row, start in zip(scores, starts, strict=True)])
    assert torch.equal(nsa_index_cache.packed_scores(*case.given, relative=False), rolled)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 16), (128, 64)])
@pytest.mark.parametrize("each", [1, 2, 4, 37])
def test_full_sizes(each, heads, page_size, paged, place):
    contexts = [32768, 5000, 131, 9999]
    lengths = [length for end in contexts for length in range(end + 1 - each, end + 1)]
    case, cu_seqlens = paged(contexts, 4 * each, heads, 128, page_size), place(torch.arange(5) * each)
    scores = nsa_index_cache.scores(*case.given, place(torch.tensor(lengths)), cu_seqlens=cu_seqlens)
    assert_scored(scores, case, torch.arange(4 * each) // each, lengths)


@pytest.mark.gpu
def test_programs_that_take_many_pages(paged, place):
    case, lengths = paged([40000], 600, heads=16, page_size=64), torch.randint(20000, 40000, (600,))
    given = *case.given, place(lengths)
    scores = nsa_index_cache.scores(*given, rows=place(lengths * 0))
    expected = nsa_index_cache.reference.scores(*given, rows=place(lengths * 0))
    torch.testing.assert_close(scores, expected, atol=0.5, rtol=1e-2)


@pytest.mark.gpu
def test_more_than_65535_queries(paged, place):
    case, rows = paged([9], 70000, page_size=64), place(torch.zeros(70000, dtype=torch.int32))
    scores = nsa_index_cache.scores(*case.given, rows + 9, rows=rows)
    torch.testing.assert_close(
        scores, nsa_index_cache.reference.scores(*case.given, rows + 9, rows=rows), atol=0.1, rtol=0
    )


def test_the_references_work_follows_the_lengths_and_not_the_table():
    def work(lengths):
        q, table = torch.ones(8, 4, 128).to(torch.float8_e4m3fn), torch.zeros(8, 2560, dtype=torch.int32)
        arguments = nsa_index_cache.allocate(1), table, q, torch.ones(8, 4), torch.tensor(lengths)
        with Footprint() as seen:
            nsa_index_cache.reference.scores(*arguments, fill=False, out=out)
        return seen.total

    out = torch.zeros(8, 163840)
    assert work([100] * 8) < 10 * 800 * 128
    assert work([100] * 7 + [10000]) < 10 * 10700 * 128
