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
    ("dim", "width", "state_len", "dtype", "activation"),
    [
        (600, 4, 3, torch.bfloat16, "silu"),
        (80, 4, 6, torch.float32, "silu"),
        (33, 2, 1, torch.float16, None),
        (5, 1, 0, torch.float32, None),
        (5, 11, 10, torch.float32, None),
        pytest.param(200, 64, 63, torch.bfloat16, "silu", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_convolution_against_float64(dim, width, state_len, dtype, activation, backend, place, place_pool):
    before, x, weight = (torch.randn(shape).to(dtype) for shape in ((9, dim, state_len), (60, dim), (dim, width)))
    bias = torch.randn(dim) if activation else None
    before[[0, 1, 2, 7]] = x[[0, 1, 50, 52, 53, 55, 57, 59]] = torch.nan  # none of it may show
    pool, filter_ = place_pool(before), {"weight": place(weight), "bias": None if bias is None else place(bias)}
    result = causal_conv1d(pool, **batch(x, place), **filter_, activation=activation, backend=backend)

    expected, after = torch.zeros(x.shape, dtype=torch.float64), before.clone()
    for slot, rows, history in histories(before, x):
        window = history[:, state_len - width + 1 :].double()
        total = torch.nn.functional.conv1d(window, weight[:, None].double(), groups=dim).T
        expected[rows] = torch.nn.functional.silu(total + bias) if activation else total
        after[slot] = history[:, rows.stop - rows.start :]
    torch.testing.assert_close(result.cpu().double(), expected, rtol=max(torch.finfo(dtype).eps, 2e-6), atol=4e-6)
    assert not result[expected == 0].any()
    assert_same_bits(pool, after)


@pytest.mark.parametrize(("dtype", "state_len"), [(torch.bfloat16, 3), (torch.float32, 5)], ids=str)
def test_any_chunking_gives_the_same_bits(dtype, state_len, backend, place, place_pool):
    x, weight, slots = torch.randn(45, 40).to(dtype), place(torch.randn(40, 4).to(dtype)), place(torch.tensor([0]))
    outcomes = []
    for chunks in ([45], [1] * 8 + [37], [2, 0, 1, 35, 3, 4]):
        pool, results = place_pool(torch.full((1, 40, state_len), torch.nan, dtype=dtype)), []
        for chunk in x.split(chunks):
            options = {"has_initial_state": bool(results), "activation": "silu", "backend": backend}
            totals = place(torch.tensor([0, len(chunk)]))
            results.append(causal_conv1d(pool, slots, place(chunk), totals, weight, **options))
        outcomes.append(torch.cat([*results, pool[0].T]))
    for outcome in outcomes[1:]:
        assert_same_bits(outcome, outcomes[0])


def test_a_chunk_shorter_than_the_state(backend, place):
    pool, slots, totals = place(torch.tensor([[[1.0, 2, 3]]])), place(torch.tensor([0])), place(torch.tensor([0, 1]))
    update_states(pool, slots, place(torch.tensor([[4.0]])), totals, has_initial_state=True, backend=backend)
    assert pool.tolist() == [[[2, 3, 4]]]
    x, weight = place(torch.tensor([[5.0]])), place(torch.tensor([[100.0, 10, 1]]))
    assert causal_conv1d(pool, slots, x, totals, weight, has_initial_state=True, backend=backend).item() == 345
    assert pool.tolist() == [[[3, 4, 5]]]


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
    for change, error, message in [
        ({"weight": place(torch.ones(8, 5))}, ValueError, "pool must have a state_len of at least 4 .* got 3"),
        ({"weight": place(torch.ones(8, 0))}, ValueError, "weight must have a width of 1 to 64, got 0"),
        ({"weight": place(torch.ones(8, 65))}, ValueError, "weight must have a width of 1 to 64, got 65"),
        ({"pool": pool.mT}, ValueError, r"pool must have shape \[slots, 8, state_len\]"),
        ({"x": x.half()}, TypeError, "pool must be torch.float16"),
        ({"slots": place(torch.tensor([0, 1]))}, ValueError, r"slots must have shape \[1\]"),
        ({"has_initial_state": None}, TypeError, "has_initial_state must be a bool or"),
        ({"activation": "gelu"}, ValueError, "activation must be None or 'silu'"),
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
