"""The reference's cost, and the derivatives that only it has."""

import pytest
import torch

from testkit.buffers import Footprint
from triton_attn_unfused import reference


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("function", ["attention", "key_mass"])
def test_memory_is_linear_in_length_and_time_follows_the_window(function, window):
    def footprint(length):
        with Footprint() as seen:
            getattr(reference, function)(
                *[torch.ones(1, length, 1, 4)] * (2 + (function == "attention")), causal=True, window=window
            )
        return seen

    short, long = footprint(4096), footprint(8192)
    assert long.largest <= min(2 * short.largest, 8192**2 // 16)
    assert (long.total < 2.2 * short.total) == (window is not None)


@pytest.mark.parametrize("window", [None, 9])
def test_results_do_not_depend_on_the_chunks(window, exact, monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._torch.dense._CHUNK_ELEMENTS", 1)
    q, k, v = (torch.randn(2, length, 2, 8) for length in (70, 50, 50))  # the first queries see no key
    options = {
        "mask": torch.randn(70, 50),
        "causal": True,
        "window": window,
        "alibi": torch.rand(2),
        "sinks": torch.rand(2),
    }
    out, probs = (each.float() for each in exact(q, k, v, **options))
    torch.testing.assert_close(reference.attention(q, k, v, **options), out)
    torch.testing.assert_close(reference.attention_with_probs(q, k, v, **options), (out, probs))
    torch.testing.assert_close(reference.key_mass(q, k, **options), probs.sum(2))


@pytest.mark.core
@pytest.mark.parametrize(("function", "count"), [("attention", 3), ("attention_with_probs", 3), ("key_mass", 2)])
def test_gradients_for_each_sample_equal_those_of_a_loop(function, count):
    def loss(k, q):
        return getattr(reference, function)(q, *[k] * (count - 1), causal=True)[0].square().sum()

    k, queries = torch.randn(1, 5, 2, 8), torch.randn(3, 1, 5, 2, 8)
    expected = torch.stack([torch.autograd.grad(loss(k.requires_grad_(), q), k)[0] for q in queries])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(k.detach(), queries), expected)


@pytest.mark.core
def test_it_can_be_compiled(trace, device):
    q = torch.randn(1, 5, 2, 8, device=device)
    torch.testing.assert_close(
        trace(reference.attention)(q, q, q, causal=True), reference.attention(q, q, q, causal=True)
    )


def test_a_call_that_does_not_fit_its_signature_gets_pythons_error():
    q = torch.ones(1, 1, 1, 1)
    for args, kwargs in [((q,), {}), ((q, q, 1.0), {}), ((q, q), {"q": q}), ((q, q), {"backend": "torch"})]:
        with pytest.raises(TypeError, match=r"scores\(\)"):
            reference.scores(*args, **kwargs)
