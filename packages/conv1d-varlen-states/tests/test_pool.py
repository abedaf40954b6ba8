import itertools

import pytest
import torch

from conv1d_varlen_states import causal_conv1d, update_states
from testkit.buffers import assert_same_bits, random_bits, spread_past_int32

# Decode and prefill mixed, with an empty sequence, a padding slot, the skipped slot, and tokens in no sequence.
TOTALS = [2, 3, 4, 4, 6, 9, 50, 53, 56, 57]
SLOTS = [4, 7, 1, 8, 2, 5, -1, 0, 6]
CONTINUED = [True, False, False, True, False, True, True, True, True]


@pytest.fixture(params=["dim contiguous", "state contiguous"])
def place_pool(request, place):
    return place if request.param == "state contiguous" else lambda pool: place(pool.mT).mT


def histories(pool, x):
    """For each sequence that is not skipped, its slot, its rows of x, and its old state followed by its tokens."""
    for slot, continued, (start, end) in zip(SLOTS, CONTINUED, itertools.pairwise(TOTALS), strict=True):
        if slot > 0 and start < end:
            old = pool[slot] if continued else torch.zeros_like(pool[slot])
            yield slot, slice(start, end), torch.cat([old, x[start:end].T], 1)


def batch(x, place):
    arguments = {"slots": SLOTS, "cu_seqlens": TOTALS, "has_initial_state": CONTINUED}
    return {name: place(torch.tensor(value)) for name, value in arguments.items()} | {"x": place(x), "skip_slot": 0}


@pytest.mark.parametrize(
    ("dim", "state_len", "dtype"),
    [
        (1100, 3, torch.bfloat16),
        (80, 4, torch.float8_e4m3fn),
        (1, 1, torch.float64),
        (7, 8, torch.float32),
        (5, 19, torch.float16),
        (5, 0, torch.float16),
        (0, 3, torch.float16),
    ],
    ids=str,
)
def test_update_against_a_loop(dim, state_len, dtype, backend, place, place_pool):
    expected, x = random_bits((9, dim, state_len), dtype), random_bits((60, dim), dtype)
    pool = place_pool(expected)
    update_states(pool, **batch(x, place), backend=backend)
    for slot, rows, history in list(histories(expected, x)):
        expected[slot] = history[:, rows.stop - rows.start :]
    assert_same_bits(pool, expected)


@pytest.mark.parametrize(
    ("dim", "width", "dilation", "state_len", "dtype", "activation"),
    [
        (600, 4, 1, 3, torch.bfloat16, "silu"),
        (80, 4, 1, 6, torch.float32, "swish"),
        (33, 2, 1, 1, torch.float16, None),
        (5, 1, 1, 0, torch.float32, None),
        (5, 1, 2, 0, torch.float32, None),
        (5, 11, 1, 10, torch.float32, None),
        (8, 4, 2, 7, torch.float16, "silu"),
        (5, 3, 9, 18, torch.float32, None),
        pytest.param(200, 64, 1, 63, torch.bfloat16, "silu", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_convolution_against_float64(dim, width, dilation, state_len, dtype, activation, backend, place, place_pool):
    before, x, weight = (torch.randn(shape).to(dtype) for shape in ((9, dim, state_len), (60, dim), (dim, width)))
    bias = torch.randn(dim) if activation else None
    before[[0, 1, 2, 7]] = x[[0, 1, 50, 52, 53, 55, 57, 59]] = torch.nan  # none of it may show
    pool, filter_ = place_pool(before), {"weight": place(weight), "bias": None if bias is None else place(bias)}
    result = causal_conv1d(
        pool, **batch(x, place), **filter_, activation=activation, dilation=dilation, backend=backend
    )

    expected, after = torch.zeros(x.shape, dtype=torch.float64), before.clone()
    for slot, rows, history in histories(before, x):
        window = history[:, state_len - (width - 1) * dilation :].double()
        total = torch.nn.functional.conv1d(window, weight[:, None].double(), dilation=dilation, groups=dim).T
        expected[rows] = torch.nn.functional.silu(total + bias) if activation else total
        after[slot] = history[:, rows.stop - rows.start :]
    torch.testing.assert_close(result.cpu().double(), expected, rtol=max(torch.finfo(dtype).eps, 2e-6), atol=4e-6)
    assert not result[expected == 0].any()
    assert_same_bits(pool, after)


@pytest.mark.parametrize(
    ("dtype", "pool_dtype", "state_len", "dilation"),
    [
        (torch.bfloat16, torch.bfloat16, 3, 1),
        (torch.float32, torch.float32, 5, 1),
        (torch.float32, torch.bfloat16, 3, 1),
        (torch.float16, torch.float32, 9, 3),
    ],
    ids=str,
)
def test_any_chunking_gives_the_same_bits(dtype, pool_dtype, state_len, dilation, backend, place, place_pool):
    x, weight, slots = torch.randn(45, 40).to(dtype), place(torch.randn(40, 4).to(dtype)), place(torch.tensor([0]))
    outcomes = []
    for chunks in ([45], [1] * 8 + [37], [2, 0, 1, 35, 3, 4]):
        pool, results = place_pool(torch.full((1, 40, state_len), torch.nan, dtype=pool_dtype)), []
        for chunk in x.split(chunks):
            options = {
                "has_initial_state": bool(results),
                "activation": "silu",
                "dilation": dilation,
                "backend": backend,
            }
            totals = place(torch.tensor([0, len(chunk)]))
            results.append(causal_conv1d(pool, slots, place(chunk), totals, weight, **options))
        outcomes.append(torch.cat([*results, pool[0].T]))
    for outcome in outcomes[1:]:
        assert_same_bits(outcome, outcomes[0])


def test_a_pool_of_another_dtype(backend, place):
    pool, slots, totals = place(torch.zeros(1, 1, 2)), place(torch.tensor([0])), place(torch.tensor([0, 3]))
    x, weight = place(torch.tensor([[1.0], [2], [3]]).bfloat16()), place(torch.tensor([[100.0, 10, 1]]))
    result = causal_conv1d(pool, slots, x, totals, weight, has_initial_state=False, backend=backend)
    assert (result.dtype, result[:, 0].tolist(), pool.tolist()) == (torch.bfloat16, [1, 12, 123], [[[2, 3]]])
    pool, x = pool.bfloat16(), place(torch.tensor([[0.0], [257], [259]]))
    update_states(pool, slots, x, totals, has_initial_state=False, backend=backend)
    assert pool.tolist() == [[[256, 260]]]  # to nearest even


def test_entries_past_the_last_sequence_are_ignored(backend, place):
    pool, slots, flags = place(torch.ones(2, 1, 1)), place(torch.tensor([0, 1])), place(torch.tensor([True, False]))
    arguments = pool, slots, place(torch.tensor([[2.0], [3]])), place(torch.tensor([0, 1]))
    result = causal_conv1d(*arguments, place(torch.tensor([[10.0, 1]])), has_initial_state=flags, backend=backend)
    assert (result.tolist(), pool.tolist()) == ([[12], [0]], [[[2]], [[1]]])


@pytest.mark.parametrize("convolves", [False, True])
def test_sequences_share_a_cached_prefix(convolves, backend, place, place_pool):
    def channels(values):
        return torch.tensor(values, dtype=torch.bfloat16)[:, None].repeat_interleave(4, 1)

    pool, x = place_pool(channels([[7, 7]] * 5 + [[1, 2], [8, 8]])), place(channels([3, 4, 5, 6, 9, 2]))
    arguments = pool, place(torch.arange(5)), x, place(torch.tensor([0, 1, 3, 4, 5, 6]))
    options = {"source_slots": place(torch.tensor([5, 5, -1, 6, 4])), "skip_slot": 6, "has_initial_state": True}
    if convolves:
        result = causal_conv1d(*arguments, place(torch.tensor([[16.0, 4, 1]] * 4)), **options, backend=backend)
        assert result[:, 3].tolist() == [27, 28, 53, 6, 9, 142]
    else:
        update_states(*arguments, **options, backend=backend)
    assert pool[:, 3].tolist() == [[2, 3], [4, 5], [0, 6], [0, 9], [7, 2], [1, 2], [8, 8]]


def test_a_chunk_shorter_than_the_state(backend, place):
    pool, slots, totals = place(torch.tensor([[[1.0, 2, 3]]])), place(torch.tensor([0])), place(torch.tensor([0, 1]))
    update_states(pool, slots, place(torch.tensor([[4.0]])), totals, has_initial_state=True, backend=backend)
    assert pool.tolist() == [[[2, 3, 4]]]
    x, weight = place(torch.tensor([[5.0]])), place(torch.tensor([[100.0, 10, 1]]))
    assert causal_conv1d(pool, slots, x, totals, weight, has_initial_state=True, backend=backend).item() == 345
    assert pool.tolist() == [[[3, 4, 5]]]


def verify(pool, tokens, accepted, weight, place, **options):
    """One step of speculative decoding, for a single sequence."""
    slots, totals, accepted = (place(torch.tensor(each)) for each in ([0], [0, len(tokens)], [accepted]))
    options = {"has_initial_state": True, "accepted": accepted} | options
    return causal_conv1d(pool, slots, place(tokens), totals, place(weight), **options)


def test_rejected_drafts_are_rolled_back(backend, place):
    pool, weight = place(torch.tensor([[[1.0, 2, 0, 0]]])), torch.tensor([[100.0, 10, 1]])
    drafts = verify(pool, torch.tensor([[3.0], [4], [5]]), 1, weight, place, backend=backend)
    assert (drafts[:, 0].tolist(), pool.tolist()) == ([123, 234, 345], [[[2, 3, 4, 5]]])
    assert verify(pool, torch.tensor([[9.0]]), 1, weight, place, backend=backend).item() == 239
    assert pool.tolist() == [[[3, 9, 4, 5]]]


@pytest.mark.parametrize(("width", "dilation", "longest"), [(4, 1, 4), (3, 2, 9), (1, 1, 3)])
def test_any_pattern_of_accepted_drafts_gives_the_same_bits(width, dilation, longest, backend, place, place_pool):
    weight, history = torch.randn(8, width).bfloat16(), (width - 1) * dilation
    pool = place_pool(torch.full((1, 8, history - 1 + longest), torch.nan).bfloat16())
    options, accepted, tokens, results = {"activation": "silu", "dilation": dilation, "backend": backend}, 99, [], []
    for step in range(10):
        drafts = torch.randn(longest if step % 2 else torch.randint(1, longest + 1, ()), 8).bfloat16()
        result = verify(pool, drafts, accepted, weight, place, has_initial_state=step > 0, **options)
        accepted = len(drafts) if step == 3 else torch.randint(1, len(drafts) + 1, ()).item()
        tokens.append(drafts[:accepted])
        results.append(result[:accepted])
    x, slots = place(torch.cat(tokens)), place(torch.tensor([0]))
    at_once = causal_conv1d(
        pool, slots, x, place(torch.tensor([0, len(x)])), place(weight), has_initial_state=False, **options
    )
    assert_same_bits(torch.cat(results), at_once)


def test_drafts_that_do_not_fit_are_skipped(backend, place):
    """The pool keeps two drafts. Only the last sequence has neither too many nor an impossible `accepted`."""
    pool, totals = place(torch.ones(5, 1, 2)), place(torch.tensor([0, 3, 4, 5, 6, 8]))
    options = {"has_initial_state": True, "accepted": place(torch.tensor([1, 0, 3, 2**32 + 1, 2])), "backend": backend}
    x, weight = place(torch.full((9, 1), 2.0)), place(torch.tensor([[10.0, 1]]))
    result = causal_conv1d(pool, place(torch.arange(5)), x, totals, weight, **options)
    assert (result[:, 0].tolist(), pool[:, 0].tolist()) == ([0] * 6 + [12, 22, 0], [[1, 1]] * 4 + [[2, 2]])


@pytest.mark.parametrize("tokens", [440, 441])
@pytest.mark.parametrize("out_too", [False, True])
def test_contiguous_tokens_give_the_same_bits(tokens, out_too, place):
    pool, x, weight = (torch.randn(shape).bfloat16() for shape in ((4, 3, 3), (tokens, 3), (3, 4)))
    outcomes = []
    for layout in ("contiguous", "transposed"):
        out = place(torch.ones_like(x), layout if out_too else "contiguous")
        arguments = (
            place(pool),
            place(torch.tensor([2, -1, 0])),
            place(x, layout),
            place(torch.tensor([3, 281, 310, 439])),
        )
        causal_conv1d(*arguments, place(weight), has_initial_state=True, out=out, backend="triton")
        outcomes.append(torch.cat([out.flatten(), arguments[0].flatten()]))
    assert_same_bits(*outcomes)


@pytest.mark.parametrize("totals", [[0], [-1, 2], [0, 4], [2, 1], [0, 2**32 + 1], [-(2**63), 2**63 - 1]], ids=str)
def test_a_sequence_outside_x_is_skipped(totals, backend, place):
    pool, slots = place(torch.full((1, 2, 3), 7.0)), place(torch.zeros(len(totals) - 1, dtype=torch.int32))
    arguments = pool, slots, place(torch.ones(3, 2)), place(torch.tensor(totals))
    update_states(*arguments, has_initial_state=False, backend=backend)
    assert not causal_conv1d(*arguments, place(torch.ones(2, 2)), has_initial_state=False, backend=backend).any()
    assert (pool == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sequences", "longest", "dim", "state_len"),
    [(70000, 2, 64, 3), (600, 5, 8192, 3), (9, 3000, 4100, 3), (900, 4, 512, 20)],
)
def test_no_program_reads_a_state_that_another_has_written(sequences, longest, dim, state_len, device, place_pool):
    # Small integers keep the sums exact, so that one stale or early value shows.
    def integers(*shape):
        return torch.randint(-4, 5, shape, device=device).bfloat16()

    pool, weight = place_pool(integers(sequences, dim, state_len)), integers(dim, 4)
    alone, expected = pool.clone(), pool.clone()
    for _ in range(4):
        totals = torch.randint(longest + 1, (sequences + 1,), device=device).cumsum(0)
        arguments = torch.randperm(sequences, device=device), integers(totals[-1].item() + 3, dim), totals
        flags = {"has_initial_state": torch.rand(sequences, device=device) < 0.9}
        wanted = causal_conv1d(expected, *arguments, weight, **flags, backend="torch")
        assert torch.equal(causal_conv1d(pool, *arguments, weight, **flags), wanted)
        update_states(alone, *arguments, **flags)
        assert torch.equal(pool, expected)
        assert torch.equal(alone, expected)


def test_refusals(backend, place):
    pool, x = place(torch.zeros(2, 8, 3)), place(torch.ones(1, 8))
    valid = {"pool": pool, "slots": place(torch.tensor([0])), "x": x, "cu_seqlens": place(torch.tensor([0, 1]))}
    valid |= {"weight": place(torch.ones(8, 4)), "has_initial_state": False}
    none, one, totals = (place(torch.tensor(each, dtype=torch.int32)) for each in ([], [1], [0, 2]))
    two_drafts = {"x": place(torch.ones(2, 8)), "cu_seqlens": totals, "accepted": one}
    for change, error, message in [
        ({"weight": place(torch.ones(8, 5))}, ValueError, "pool must have a state_len of at least 4 .* got 3"),
        ({"weight": place(torch.ones(8, 0))}, ValueError, "weight must have a width of 1 to 64, got 0"),
        ({"weight": place(torch.ones(8, 65))}, ValueError, "weight must have a width of 1 to 64, got 65"),
        ({"pool": pool.mT}, ValueError, r"pool must have shape \[slots, 8, state_len\]"),
        ({"pool": pool.int()}, TypeError, "pool must be torch.float16"),
        ({"dilation": 2}, ValueError, "pool must have a state_len of at least 6 .* got 3"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1, got 0"),
        ({"dilation": 4097}, ValueError, "dilation must be at most 4096"),
        ({"slots": None}, TypeError, "slots must be a torch.Tensor"),
        ({"slots": none}, ValueError, "slots must have an entry for each of 1 sequences, got 0"),
        ({"source_slots": none}, ValueError, "source_slots must have an entry for each"),
        ({"accepted": none}, ValueError, "accepted must have an entry for each"),
        ({"has_initial_state": none.bool()}, ValueError, "has_initial_state must have an entry for each"),
        (two_drafts, ValueError, "pool must have a state_len of at least 4 to keep 2 draft tokens .* got 3"),
        ({"has_initial_state": None}, TypeError, "has_initial_state must be a bool or"),
        ({"activation": "gelu"}, ValueError, "activation must be None, 'silu' or 'swish'"),
        ({"activation": True}, TypeError, "activation must be"),
        ({"out": x}, ValueError, "out must not overlap x"),
    ]:
        with pytest.raises(error, match=message):
            causal_conv1d(**valid | change, backend=backend)
    assert not pool.any()


@pytest.mark.large
def test_a_sequence_that_starts_past_int32(device):
    x, pool = spread_past_int32(torch.arange(8.0)[:, None], 0, device), torch.zeros(1, 1, 1, device=device)
    slots, cu_seqlens = torch.tensor([0], device=device), torch.tensor([7, 8], dtype=torch.int32, device=device)
    update_states(pool, slots, x, cu_seqlens, has_initial_state=False, backend="triton")
    assert pool.item() == 7


@pytest.mark.large
def test_a_source_past_int32(place, device):
    pool = spread_past_int32(torch.tensor([[[0.0, 0]], [[0, 0]], [[1, 2]]]).half(), 0, device)
    slots, sources, totals = (place(torch.tensor(each).int()) for each in ([0], [2], [0, 1]))
    update_states(pool, slots, place(torch.tensor([[3.0]])), totals, has_initial_state=True, source_slots=sources)
    assert pool[0].tolist() == [[2, 3]]
