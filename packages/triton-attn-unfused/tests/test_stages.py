import itertools

import pytest
import torch

import triton_attn_unfused as attn

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def assert_rounds_to(actual, exact, dtype, atol):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().double(), exact, atol=atol, rtol=max(torch.finfo(dtype).eps, 3e-5))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_scores_dtype(dtype, backend, place):
    q, k = torch.randn(2, 1, 9, 2, 24, dtype=torch.float16)
    exact = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * 24**-0.5
    assert_rounds_to(attn.scores(place(q), place(k), dtype=dtype, backend=backend), exact, dtype, 1e-5)


@pytest.mark.parametrize("k_len", [1, 512, 513, 2049, 8192, 8193, 70001])
def test_softmax_of_rows_of_any_length(k_len, backend, place):
    scores = torch.randn(1, 1, 4, k_len) * 4 + torch.tensor([0, 1e3, 0, 0])[:, None]
    scores[0, 0, 2], scores[0, 0, 3, :-1] = -torch.inf, -torch.inf
    exact = scores.double().softmax(-1).nan_to_num(0.0)
    assert_rounds_to(attn.softmax(place(scores), backend=backend), exact, torch.float32, 1e-9)


def test_softmax_of_long_rows_applies_mask_and_causal(backend, place):
    scores, mask = torch.randn(1, 2, 3, 9000), torch.rand(3, 9000) < 0.5
    exact = scores.double().masked_fill(~mask.tril(8997), -torch.inf).softmax(-1)
    probs = attn.softmax(place(scores), mask=place(mask), causal=True, dtype=torch.bfloat16, backend=backend)
    assert_rounds_to(probs, exact, torch.bfloat16, 0)


@pytest.mark.gpu
def test_the_mask_holds_past_350000_rows(device):
    keep = torch.rand(3, 2, 60000, 8, device=device) < 0.5
    probs = attn.softmax(torch.zeros(keep.shape, device=device), mask=keep)
    torch.testing.assert_close(probs, keep / keep.sum(-1, keepdim=True).clamp(min=1))


@pytest.mark.parametrize(("probs_dtype", "v_dtype"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_weighted_sum_of_mixed_dtypes(probs_dtype, v_dtype, backend, place):
    probs, v = torch.rand(1, 2, 20, 70).to(probs_dtype), torch.rand(1, 70, 2, 16).to(v_dtype)
    exact = torch.einsum("bhqk,bkhd->bqhd", probs.double(), v.double())
    assert_rounds_to(attn.weighted_sum(place(probs), place(v), backend=backend), exact, v_dtype, 0)


@pytest.mark.parametrize(("weight", "value"), [(2.0**-30, 2.0**15), (2.0**20, 2.0**-10)])
def test_weights_outside_the_range_of_float16_values(weight, value, backend, place):
    probs, v = torch.full((1, 1, 1, 4), weight), torch.full((1, 4, 1, 1), value, dtype=torch.float16)
    assert attn.weighted_sum(place(probs), place(v), backend=backend).item() == 4 * weight * value


@pytest.mark.parametrize("v_dtype", FLOATS, ids=str)
def test_float32_weights_that_nearly_cancel(v_dtype, backend, place):
    probs, v = torch.tensor([1 + 2**-20, -1]).view(1, 1, 1, 2), torch.full((1, 2, 1, 1), 1024, dtype=v_dtype)
    assert attn.weighted_sum(place(probs), place(v), backend=backend).item() == 2**-10


@pytest.mark.parametrize("k_len", [30, 9000])
def test_softmax_takes_the_options_of_attention(k_len, backend, qkv, place, exact):
    (q, k, v), mask = qkv(2, k_len, dtype=torch.float32, batch=1), place(torch.rand(k_len) < 0.8)
    options = {"mask": mask, "causal": True, "window": k_len // 2, "softcap": 1.5}
    options |= {"alibi": place(torch.rand(2) / k_len), "sinks": place(torch.randn(2) + 3)}
    probs = attn.softmax(attn.reference.scores(q, k), **options, backend=backend)
    torch.testing.assert_close(probs.cpu().double(), exact(q, k, v, **options)[1], atol=0, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_an_infinite_weight_or_value_gives_infinity(dtype, backend, place):
    probs = torch.tensor([[torch.inf, 0.3], [0.3, 1e-20], [-0.7, 1.0]])
    v = torch.tensor([[2, torch.inf, 0], [1, 1, 1]])
    out = attn.weighted_sum(place(probs[None, None]), place(v.to(dtype)[None, :, None]), backend=backend)
    torch.testing.assert_close(out[0, :, 0].cpu(), (probs @ v).to(dtype), equal_nan=True)
