"""`scores`, against a float64 formula on unpaged keys."""

from types import SimpleNamespace

import pytest
import torch

import nsa_index_cache
from nsa_index_cache._kernels import tiles
from testkit.buffers import Footprint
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
        given = place(cache, packed=True), place(table), place(q), place(weights)
        return SimpleNamespace(given=given, keys=keys, scales=scales, q=q, weights=weights)

    return make


def assert_scored(scores, case, rows, lengths, rest=-torch.inf):
    for query, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        q, weights = case.q[query].double(), case.weights[query].double()
        keys, scales = case.keys[row][:length].double(), case.scales[row][:length].double()
        expected = weights @ (q @ keys.T).relu() * scales
        # fp8 matrix units keep about 13 bits of a sum.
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
    ],
)
def test_refusals(queries, heads, head_dim, options, message, paged, backend, place):
    case = paged([3], queries, heads, head_dim)
    with pytest.raises(ValueError, match=message):
        nsa_index_cache.scores(*case.given, place(torch.ones(queries).int()), **options, backend=backend)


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
