import itertools

import pytest
import torch

from conv1d_varlen_states import compat, last_states
from testkit.buffers import assert_same_bits, random_bits

DTYPES = [torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize(("dim", "state_len"), [(0, 2), (5, 0), (1, 1), (80, 3), (4100, 4), (3, 70)])
@pytest.mark.parametrize("continued", [False, True])
def test_against_a_loop(dim, state_len, continued, backend, place):
    totals = [1, 1, 2, 5, 9, 90]
    x, before = random_bits((93, dim), torch.float16), torch.zeros(5, dim, state_len, dtype=torch.float16)
    if continued:
        before = random_bits(before.shape, torch.float16)
    spans = enumerate(itertools.pairwise(totals))
    expected = torch.stack([torch.cat([before[s], x[start:end].T], 1)[:, end - start :] for s, (start, end) in spans])
    initial = place(before) if continued else None
    states = last_states(place(x), place(torch.tensor(totals)), state_len, initial_states=initial, backend=backend)
    assert_same_bits(states, expected)
    assert states.stride(1) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_chunking_gives_the_same_state(dtype, backend, place):
    x, state = random_bits((12, 16), dtype), None
    for chunk in x.split([5, 0, 4, 1, 2]):
        totals = place(torch.tensor([0, len(chunk)]))
        state = last_states(place(chunk), totals, 4, initial_states=state, backend=backend)
    assert_same_bits(state[0], x[-4:].T)


def test_a_chunk_shorter_than_the_state(backend, place):
    x, totals, before = torch.tensor([[4.0]]), torch.tensor([0, 1]), torch.tensor([[[1.0, 2.0, 3.0]]])
    states = last_states(place(x), place(totals), 3, initial_states=place(before), backend=backend)
    assert states.tolist() == [[[2, 3, 4]]]


@pytest.mark.parametrize("totals", [[-1, 1], [0, 4], [2, 1], [4, 4], [0, 2**32 + 1], [-(2**63), 2**63 - 1]], ids=str)
def test_a_sequence_outside_x_gives_zeros(totals, backend, place):
    x, before = place(torch.ones(3, 2)), place(torch.ones(1, 2, 4))
    states = last_states(x, place(torch.tensor(totals)), 4, initial_states=before, backend=backend)
    assert_same_bits(states, torch.zeros(1, 2, 4))


def test_no_sequences(backend, place):
    assert last_states(place(torch.ones(3, 2)), place(torch.tensor([0])), 4, backend=backend).shape == (0, 2, 4)


@pytest.mark.large
def test_token_whose_offset_passes_int32(backend, device):
    x = torch.empty(524289, 4096, dtype=torch.int8, device=device)
    x[-1] = 7
    totals = torch.tensor([0, 524289], dtype=torch.int32, device=device)
    assert (last_states(x, totals, 1, backend=backend) == 7).all()


def test_65536_sequences(backend, device):
    x = random_bits((65536, 2), torch.int8).to(device)
    assert torch.equal(last_states(x, torch.arange(65537, device=device), 1, backend=backend)[:, :, 0], x)


def test_refusals(backend, place):
    x, totals, states = place(torch.ones(3, 2)), place(torch.tensor([0, 3])), place(torch.zeros(1, 2, 4))
    for arguments, options, message in [
        ((x, totals, -1), {}, "state_len must be at least 0"),
        ((x, totals[:0], 4), {}, "cu_seqlens must have sequences"),
        ((x, totals, 3), {"initial_states": states}, r"initial_states must have shape \[1, 2, 3\]"),
        ((x, totals, 4), {"initial_states": states, "out": states[:]}, "out must not overlap initial_states"),
    ]:
        with pytest.raises(ValueError, match=message):
            last_states(*arguments, **options, backend=backend)
    assert not states.any()


@pytest.mark.parametrize("function", [compat.causal_conv1d_varlen_states, compat.causal_conv1d_varlen_states_ref])
def test_causal_conv1d_names(function, place):
    states = function(x=place(torch.arange(8.0).view(4, 2)), cu_seqlens=place(torch.tensor([0, 1, 4])), state_len=2)
    assert states.tolist() == [[[0, 0], [0, 1]], [[4, 6], [5, 7]]]
    assert states.stride(1) == 1
