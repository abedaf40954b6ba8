"""`row_stats`, and the weights of `key_mass`."""

import math

import pytest
import torch

import triton_attn_unfused as attn


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("q_len", "k_len"), [(40, 150), (30, 20), (2, 700)], ids=["chunk", "empty rows", "split"])
@pytest.mark.parametrize("every_option", [False, True])
def test_row_stats(every_option, q_len, k_len, dtype, backend, qkv, place, exact):
    (q, k, v), options = qkv(q_len, k_len, 4, 2, 24, dtype=dtype, batch=1), {"causal": True, "scale": 0.6}
    if every_option:
        options |= {"alibi": place(torch.rand(4) / 64), "softcap": 4.0, "window": 650}
        options["mask"] = place(torch.rand(q_len, k_len) < 0.8)
    sinks = place(torch.randn(4) + 4) if every_option else None
    lse, entropy, max_logit = attn.row_stats(q, k, **options, sinks=sinks, backend=backend)
    assert_close(entropy, torch.special.entr(exact(q, k, v, **options, sinks=sinks)[1]).sum(3))
    # Beside a sink of 10, a row's probabilities tell its logits.
    probs = exact(q, k, v, **options, sinks=torch.full([4], 10.0))[1]
    logits = (probs / (1 - probs.sum(3, keepdim=True))).log() + 10
    assert_close(max_logit, logits.amax(3))
    assert_close(lse, logits.logsumexp(3) if sinks is None else logits.logsumexp(3).logaddexp(sinks.cpu()[:, None]))


def test_row_stats_of_equal_logits_however_large(backend, device):
    q, offsets = torch.zeros(1, 3, 1, 8, device=device), torch.tensor([0, 1e30, torch.finfo().min], device=device)
    lse, entropy, max_logit = attn.row_stats(q, q[:, :1].expand(1, 100, 1, 8), mask=offsets[:, None], backend=backend)
    torch.testing.assert_close(entropy[0, 0], torch.full_like(offsets, math.log(100)))
    torch.testing.assert_close((lse[0, 0], max_logit[0, 0]), (offsets + math.log(100), offsets))


def test_nan_shows_in_row_stats_unless_it_is_padding(backend, qkv, device):
    q, k, _ = qkv(3, 5, batch=1)
    k[:, 4] = torch.nan
    assert all(each.isnan().all() for each in attn.row_stats(q, k, backend=backend))
    padded = attn.row_stats(q, k, mask=torch.arange(5, device=device) < 4, backend=backend)
    torch.testing.assert_close(padded, attn.row_stats(q, k[:, :4], backend=backend))


def test_query_weights_multiply_each_querys_share(backend, qkv, place, exact):
    (q, k, v), weights = qkv(70, 80, 4, 2), torch.randn(2, 70)
    mass = attn.key_mass(q, k, causal=True, query_weights=place(weights), backend=backend)
    assert_close(mass, (exact(q, k, v, causal=True)[1] * weights[:, None, :, None]).sum(2))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16], ids=str)
def test_padding_queries_are_left_out(dtype, backend, qkv, device):
    (q, k, _), real = qkv(64, 64, batch=1), torch.arange(64, device=device) < 24
    q[:, 24:] = k[:, 24:] = torch.nan
    mass = attn.key_mass(q, k, mask=real, query_weights=real[None].to(dtype), backend=backend)
    assert_close(mass.sum(2), torch.full([1, 2], 24.0).double())
