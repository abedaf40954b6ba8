"""The stages and `attention`, against float64."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import assert_same_bits
from testkit.examples import as_tuple

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5}


def chained(q, k, v, *, scale=None, backend, **options):
    probs = attn.softmax(attn.scores(q, k, scale=scale, backend=backend), **options, backend=backend)
    return attn.weighted_sum(probs, v, backend=backend)


@pytest.fixture(params=[attn.attention, chained], ids=["attention", "stages"])
def attend(request, backend):
    return lambda *tensors, **options: request.param(*tensors, **options, backend=backend)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    "shape",  # q_len, k_len, heads, kv_heads, dim, v_dim
    [(1, 200, 4, 1, 64, 64), (45, 70, 6, 2, 80, 24), (130, 33, 1, 1, 7, 1), (3, 70, 8, 1, 576, 512)],
    ids=str,
)
def test_shapes_and_dtypes(shape, dtype, attend, exact, qkv):
    tensors = qkv(*shape, dtype=dtype, batch=1)
    assert_close(attend(*tensors, causal=True), exact(*tensors, causal=True)[0], dtype)


@pytest.mark.parametrize("shape", [(), (70,), (20, 1), (20, 70), (2, 1, 1, 70), (4, 20, 70), (2, 4, 20, 70)], ids=str)
@pytest.mark.parametrize("kind", [torch.bool, torch.float32], ids=str)
def test_masks_broadcast(shape, kind, attend, exact, qkv, place):
    tensors, keep = qkv(20, 70, heads=4, kv_heads=1), torch.rand(shape) < 0.7
    mask = place(keep if kind == torch.bool else torch.randn(shape).masked_fill(~keep, -torch.inf))
    assert_close(attend(*tensors, mask=mask), exact(*tensors, mask=mask)[0], torch.float16)


@pytest.mark.parametrize("scale", [1, 0, -0.5])
def test_scales_mean_what_they_say(scale, attend, exact, qkv):
    tensors = qkv(20, 70)
    assert_close(
        attend(*tensors, scale=scale, causal=True), exact(*tensors, scale=scale, causal=True)[0], torch.float16
    )


@pytest.mark.parametrize(
    ("fill", "options", "expected"),
    [
        (32, {"scale": 0.125}, [1.5, 1.5]),  # q . k overflows float16
        (0, {"mask": [[-torch.inf, -torch.inf], [0, 0]]}, [0, 1.5]),
        (0, {"mask": [[torch.finfo(torch.float32).min] * 2, [0, -1e9]]}, [1.5, 1]),
        (0, {"causal": True}, [1, 1.5]),
        (65504, {"scale": 0.3}, [1.5, 1.5]),  # logits of 8e10, where a peak rounded apart from them overflows
    ],
)
def test_known_results(fill, options, expected, attend, place):
    q = place(torch.full((1, 2, 1, 64), fill, dtype=torch.float16))
    v = place(torch.tensor([1, 2], dtype=torch.float16).view(1, 2, 1, 1))
    options = {name: place(torch.tensor(x)) if isinstance(x, list) else x for name, x in options.items()}
    assert attend(q, q, v, **options).flatten().tolist() == expected


def test_float32_is_not_cut_to_tf32(attend, place):
    q, v = place(torch.ones(1, 1, 1, 16)), place(torch.full((1, 1, 1, 16), 1 + 2**-12))
    assert (attend(q, q, v) == 1 + 2**-12).all()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("dim", "v_dim"), [(24, 8), (64, 24), (16, 64)])
def test_keys_and_values_of_unlike_widths(dim, v_dim, dtype, exact, qkv, place):
    (q, k, v), mask = qkv(21, 70, 4, 2, dim, v_dim, dtype, batch=1), place(torch.randn(21, 70))
    expected = exact(q, k, v, mask=mask)[0]
    for out in attn.attention(q, k, v, mask=mask), attn.attention_with_probs(q, k, v, mask=mask)[0]:
        torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_each_head_reads_its_own_sink(exact, qkv, place):
    (q, k, v), sinks = qkv(3, 5), place(torch.tensor([-1.0, 3.0]), "stepped")
    out = attn.attention(q, k, v, sinks=sinks, backend="triton")
    torch.testing.assert_close(out.cpu().double(), exact(q, k, v, sinks=sinks)[0], atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
def test_float32_follows_the_matmul_precision_at_each_call(place):
    q, v = place(torch.ones(1, 1, 1, 16)), place(torch.full((1, 1, 1, 16), 1 + 2**-12))
    results = []
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        results.append(attn.attention(q, q, v).max().item())
    assert results == [1 + 2**-12, 1, 1 + 2**-12]


def test_autocast_does_not_lower_the_sums(attend, exact, qkv, device):
    tensors = qkv(5, 9, dtype=torch.float32)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        result = attend(*tensors)
    assert_close(result, exact(*tensors)[0], torch.float32)


def test_nan_in_a_hidden_key_does_not_show_and_in_a_visible_one_does(attend, exact, qkv, place):
    q, k, v = qkv(2, 3, batch=1)
    k[:, 1] = torch.nan
    result = attend(q, k, v, mask=place(torch.tensor([[True, False, True], [True, True, True]])))
    assert_close(result[:, :1], exact(q[:, :1], k[:, ::2], v[:, ::2])[0], torch.float16)
    assert result[:, 1].isnan().all()


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 4), (20, 140), (1, 600)])
@pytest.mark.parametrize("is_additive", [False, True])
def test_nan_that_a_padding_mask_hides_does_not_show(q_len, k_len, is_additive, backend, exact, qkv, place):
    (q, k, v), kept = qkv(q_len, k_len, 2, 1, batch=1), torch.arange(k_len) % 50 % 7 < 2
    mask = place(kept.float().log() if is_additive else kept)
    out, probs = exact(q, k, v, mask=mask)
    k[:, ~kept], v[:, ~kept] = torch.nan, torch.inf
    assert_close(attn.attention(q, k, v, mask=mask, backend=backend), out, torch.float16)
    for found, expected in zip(
        attn.attention_with_probs(q, k, v, mask=mask, backend=backend), (out, probs), strict=True
    ):
        assert_close(found, expected, torch.float16)
    assert attn.key_mass(q, k, mask=mask, backend=backend).isfinite().all()


@pytest.mark.parametrize(
    "function", [attn.attention, lambda *given, **options: attn.attention_with_probs(*given, **options)[0]]
)
def test_nan_that_a_padding_mask_hides_reaches_no_gradient(function, backend, place):
    q, k = place(torch.zeros(1, 1, 1, 1)), place(torch.tensor([0, 1, torch.nan, torch.nan]).view(1, 4, 1, 1))
    out = function(q.requires_grad_(), k.requires_grad_(), k, mask=~k.isnan().flatten(), backend=backend)
    q_grad, k_grad = torch.autograd.grad(out, (q, k))
    assert (out.item(), q_grad.item(), k_grad.flatten().tolist()) == (0.5, 0.25, [0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    ("dim", "dtype", "length"),
    [
        (16, torch.float16, 80),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [(128, torch.half, 1200), (64, torch.bfloat16, 704), (128, torch.float32, 600)]
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [attn.attention, attn.attention_with_probs])
@pytest.mark.usefixtures("_row_by_row")
def test_batch_invariance_holds_alone_in_chunks_and_under_padding(dim, dtype, length, function, backend, qkv, place):
    q, k, v = qkv(length, length, 2, 1, dim, dim, dtype)
    options, mask = (
        {"causal": True, "batch_invariant": True, "backend": backend},
        place(torch.ones(2, 1, 1, length).bool()),
    )
    mask[0, ..., :9] = False
    whole = as_tuple(function(q, k, v, mask=mask, **options))
    for start, end in [(0, 7), (7, length - 16), (length - 1, length)]:
        out, *probs = as_tuple(function(q[1:, start:end], k[1:, :end], v[1:, :end], **options))
        assert_same_bits(out, whole[0][1:, start:end])
        for each in probs:
            assert_same_bits(each, whole[1][1:, :, start:end, :end])


@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len", "heads", "v_dim"])
def test_empty_inputs(empty, attend, qkv):
    q, k, v = qkv(**{"q_len": 3, "k_len": 3, empty: 0})
    result = attend(q, k, v, causal=True)
    assert result.shape == (*q.shape[:3], v.shape[3])
    assert not result.any()


@pytest.mark.gpu
def test_16384_keys(attend, exact, qkv):
    tensors = qkv(2, 16384, heads=1, kv_heads=1, batch=1)
    assert_close(attend(*tensors, causal=True, scale=1), exact(*tensors, causal=True, scale=1)[0], torch.float16)


@pytest.mark.parametrize("softcap", [1e30, 1e37, 3e38])
def test_a_huge_softcap_changes_nothing(softcap, backend, qkv, exact):
    q, k, v = qkv(5, 20, dtype=torch.float32)
    out, probs = attn.attention_with_probs(q, k, v, softcap=softcap, backend=backend)
    torch.testing.assert_close((out.cpu(), probs.cpu()), tuple(each.float() for each in exact(q, k, v)))
