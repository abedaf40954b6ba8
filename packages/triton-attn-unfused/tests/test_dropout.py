"""Dropout: one mask on both back ends, forward and backward, that follows torch's generator."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import triton_attn_unfused as attn
from testkit.examples import core_cases
from testkit.gradients import assert_near, gradients

RATE = 0.3


def seeded(function, *args, **kwargs):
    torch.manual_seed(5)
    return function(*args, **kwargs)


def factors(q, k, rate=RATE):
    """What a call after `seeded` multiplies each probability by."""
    _, probs = seeded(attn.reference.attention_with_probs, q.detach() * 0, k.detach(), k.detach(), dropout=rate)
    return (probs > 0).double() / (1 - rate)


@pytest.mark.parametrize(
    ("q_len", "k_len", "options"),
    [(70, 96, {}), (40, 75, {"causal": True, "window": 20}), (2, 600, {}), (3, 5, {"batch_invariant": True})],
    ids=["aligned", "window", "split", "invariant"],
)
@pytest.mark.parametrize("function", [attn.attention, attn.attention_with_probs], ids=["out", "probs"])
def test_results_and_gradients_use_one_mask(function, q_len, k_len, options, backend, qkv, exact, monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._chunked_backward.CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("triton_attn_unfused._chunked_backward.MIN_CHUNK_QUERIES", 36)
    leaves = [each.requires_grad_() for each in qkv(q_len, k_len, 2, 1, 64, 64, batch=1 + (q_len < 4))]
    returned = seeded(function, *leaves, dropout=RATE, **options, backend=backend)
    results = [returned] if function is attn.attention else returned
    bounds = {name: value for name, value in options.items() if name != "batch_invariant"}
    expected = exact(*leaves, keep=factors(*leaves[:2]), **bounds)[: len(results)]
    assert_near(results, [each.to(results[0]) for each in expected])
    assert_near(gradients(results, leaves), gradients(expected, leaves))


def test_without_gradients_and_into_out(backend, qkv, exact):
    q, k, v = qkv(5, 9)
    out = seeded(attn.attention, q, k, v, dropout=RATE, out=torch.empty_like(q), backend=backend)
    assert_near([out], [exact(q, k, v, keep=factors(q, k))[0].to(out)])


def test_the_mask_looks_independent(device):
    q = torch.zeros(2, 512, 2, 1, device=device)
    kept = (factors(q, q) > 0).double() - (1 - RATE)
    noise = 5 * (RATE * (1 - RATE)) ** 0.5 / kept.numel() ** 0.5  # five standard errors
    assert abs(kept.mean()) < noise
    for axis, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 16), (3, 255)]:
        assert abs((kept * kept.roll(shift, axis)).mean()) < noise * 0.7
    for axis in (2, 3):  # each key's and each query's count varies as a binomial's does
        assert 0.85 < kept.sum(axis).var() / (512 * RATE * (1 - RATE)) < 1.15


def test_the_generator_moves_only_when_something_is_dropped(backend, qkv, device):
    (q, k, v), state = qkv(4, 30), torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    before = state()
    plain = attn.attention(q, k, v, dropout=0, backend=backend)
    with pytest.raises(ValueError, match="v must have shape"):
        attn.attention(q, k, v[:, 1:], dropout=RATE, backend=backend)
    with pytest.raises(ValueError, match="out must have shape"):
        attn.attention(q, k, v, dropout=RATE, out=torch.empty_like(v), backend=backend)
    assert torch.equal(state(), before)
    first, second = (attn.attention(q, k, v, dropout=RATE, backend=backend) for _ in range(2))
    assert not torch.equal(first, second)
    assert not torch.equal(first, plain)


def test_a_rate_of_one_drops_everything(backend, qkv):
    leaves = [each.requires_grad_() for each in qkv(3, 5)]
    results = [
        attn.attention(*leaves, dropout=1, backend=backend),
        *attn.attention_with_probs(*leaves, dropout=1.0, backend=backend),
    ]
    assert not any(each.any() for each in (*results, *gradients(results, leaves)))


def test_a_high_rate_does_not_overflow_long_float16_rows(qkv, exact):
    q, k, v = qkv(16, 1040, 1, 1, batch=1)
    results = seeded(
        attn.attention_with_probs, q, k, v, scale=8.0, dropout=0.875, batch_invariant=True, backend="triton"
    )
    assert_near(results, [each.to(q) for each in exact(q, k, v, scale=8.0, keep=factors(q, k, 0.875))])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, backend, qkv):
    def attend(q):
        return attn.attention(q, k, v, dropout=RATE, backend=backend)

    q, k, v = qkv(5, 9, batch=1)
    seeded(checkpoint, attend, q.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert torch.equal(q.grad, *torch.autograd.grad(seeded(attend, q).sum(), q))


@pytest.mark.parametrize("rate", core_cases([RATE, np.float64(0.25)], RATE))
def test_torch_compile(rate, trace, place):
    def call(x, rate):
        return [attn.attention(x, x, x, dropout=rate), *attn.attention_with_probs(x, x, x, dropout=rate)]

    compiled, x = trace(call), place(torch.randn(1, 5, 2, 8)).clone().requires_grad_()
    with torch._inductor.config.patch(fallback_random=True):
        found, expected = (seeded(each, x, rate) for each in (compiled, call))
    assert_near([*found, *gradients(found, [x])], [*expected, *gradients(expected, [x])])


@pytest.mark.gpu
@pytest.mark.allocator
def test_each_replay_of_a_cuda_graph_draws_a_new_mask_for_both_passes(device):
    """With the identity as values, the output is the probabilities, and the values' gradient their sum by key."""
    q, v, graph = (
        torch.zeros(1, 64, 1, 64, device=device),
        torch.eye(64, device=device)[None, :, None],
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        out = attn.attention(q, q, v.requires_grad_(), dropout=RATE)
        (v_grad,) = torch.autograd.grad(out.sum(), v)
    masks = []
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(v_grad[0, :, 0, 0], out[0, :, 0].sum(0))
        masks.append(out > 0)
    assert not torch.equal(*masks)
