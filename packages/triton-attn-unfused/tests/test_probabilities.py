"""`attention_with_probs` and `key_mass`, with every option and on every path through the kernels, against float64."""

import itertools
import math

import pytest
import torch

import triton_attn_unfused as attn

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5}
MASKS, BOUNDS = [None, "padding", "boolean", "additive"], [{}, {"causal": True}, {"causal": True, "window": 37}]
EXTRAS = [names for count in range(4) for names in itertools.combinations(["alibi", "softcap", "sinks"], count)]
COMBINATIONS = list(itertools.product(MASKS, BOUNDS, EXTRAS))
# The interpreter has time for every 7th, which still pairs each kind of mask and of bound with each option.
SOME = [each if i % 7 == 0 else pytest.param(*each, marks=pytest.mark.gpu) for i, each in enumerate(COMBINATIONS)]


@pytest.fixture
def check(backend, exact):
    def compare(tensors, **options):
        (out, probs), dtype = exact(*tensors, **options), tensors[0].dtype
        results = attn.attention_with_probs(*tensors, **options, backend=backend)
        mass = attn.key_mass(*tensors[:2], **options, backend=backend)
        assert [each.dtype for each in (*results, mass)] == [dtype, dtype, torch.float32]
        out_found, probs_found = (result.cpu().double() for result in results)
        torch.testing.assert_close(out_found, out, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
        torch.testing.assert_close(probs_found, probs, atol=1e-7, rtol=TOLERANCE[dtype])
        torch.testing.assert_close(mass.cpu().double(), probs.sum(2), atol=1e-9, rtol=1e-4)
        assert not probs_found[probs == 0].any()

    return compare


@pytest.fixture
def every_option(place):
    def make(mask, extras, q_len, k_len, heads):
        keep = torch.rand(heads, q_len, k_len) < 0.7
        keep[0, 0] = False
        masks = {"boolean": keep, "additive": torch.randn(keep.shape).masked_fill(~keep, -torch.inf)}
        masks["padding"] = (torch.arange(k_len) > k_len // 2) & (torch.arange(k_len) < k_len - 3)
        values = {"alibi": place(torch.rand(heads) / 8), "softcap": 2.5, "sinks": place(2 * torch.randn(heads))}
        return {"mask": mask and place(masks[mask])} | {name: values[name] for name in extras}

    return make


@pytest.mark.parametrize(("mask", "bounds", "extras"), SOME, ids=str)
def test_options_in_any_combination(mask, bounds, extras, check, qkv, every_option):
    check(qkv(40, 144, kv_heads=1, batch=1), **bounds, **every_option(mask, extras, 40, 144, 2))


@pytest.mark.parametrize(
    ("shape", "window", "dtype"),  # q_len, k_len, heads, kv_heads, dim, v_dim
    [
        ((150, 70, 1, 1, 7, 1), 1, torch.bfloat16),  # queries before the first key
        ((70, 192, 1, 1, 80, 24), 65, torch.bfloat16),  # whole tiles
        ((33, 80, 3, 1, 24, 40), 2**40, torch.float32),
        ((3, 70, 2, 1, 576, 512), 66, torch.float16),  # keys in pieces, and values shared among programs
        ((1, 777, 2, 1, 16, 16), 600, torch.float16),  # keys split among programs
        ((18, 656, 1, 1, 16, 300), 570, torch.bfloat16),  # both keys and values split
    ],
    ids=str,
)
def test_shapes_with_every_option(shape, window, dtype, check, qkv, every_option):
    options = every_option("boolean", EXTRAS[-1], *shape[:3])
    check(qkv(*shape, dtype=dtype, batch=1), causal=True, window=window, **options)


@pytest.mark.parametrize(
    "kept",
    [[], [(0, 256)], [(0, 64)], [(65, 256)], [(0, 100), (101, 256)], [(255, 256)]],
    ids=["none", "all", "left", "right", "a hole", "the last"],
)
def test_padding_anywhere(kept, check, qkv, place):
    mask = torch.zeros(256, dtype=torch.bool)
    for start, end in kept:
        mask[start:end] = True
    check(qkv(17, 256, 1, 1), mask=place(torch.stack([mask, ~mask])[:, None, None]))


@pytest.mark.parametrize("level", [-1e4, -100, -50, 60, 100, 1e4])
def test_one_row_of_logits_far_from_zero(level, check, qkv):
    """A first pass takes the peak to be zero, and has to notice where that will not do."""
    q, k, v = qkv(20, 80, 1, 1, dtype=torch.bfloat16, batch=1)
    q, k = q.round(), k.round()  # so that the products are exact
    q[..., 0], k[..., 0] = 0, 4
    q[0, 7, 0, 0] = level
    check((q, k, v))


def test_equal_logits_too_large_for_a_fused_exponent(backend, place):
    q = place(torch.full((1, 32, 1, 64), 65504, dtype=torch.float16))
    assert (attn.attention_with_probs(q, q, q, scale=0.3, backend=backend)[1] == 1 / 32).all()


def test_probabilities_too_small_for_float16_still_weigh_their_values(backend, place):
    q, v = place(torch.zeros(1, 1100, 1, 16).half()), place(torch.full((1, 1100, 1, 16), 1e4).half())
    out, probs = attn.attention_with_probs(q[:, :260], q, v, sinks=place(torch.tensor([18.0])), backend=backend)
    assert not probs.any()
    assert out.flatten().tolist() == pytest.approx([1100 * 1e4 / (1100 + math.exp(18))] * out.numel(), rel=2e-3)


@pytest.mark.parametrize(("sink", "share"), [(-torch.inf, 0.5), (0, 0.25), (1e4, 0), (torch.inf, 0)])
def test_extreme_sinks(sink, share, backend, place):
    q, mask = place(torch.zeros(1, 2, 1, 16)), place(torch.tensor([[False, False], [True, True]]))
    sinks = place(torch.tensor([sink + 0.6931472]))
    probs = attn.attention_with_probs(q, q, q, mask=mask, sinks=sinks, backend=backend)[1]
    assert probs.flatten().tolist() == pytest.approx([0, 0, share, share])


@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len", "heads", "dim", "v_dim"])
def test_empty_inputs(empty, backend, qkv):
    q, k, v = qkv(**{"q_len": 18, "k_len": 4, empty: 0})
    (out, probs), mass = (
        attn.attention_with_probs(q * 0, k, v, backend=backend),
        attn.key_mass(q * 0, k, backend=backend),
    )
    assert (out.shape, probs.shape) == ((*q.shape[:3], v.shape[3]), (len(q), q.shape[2], q.shape[1], k.shape[1]))
    assert (probs == 0.25).all()
    assert (mass == q.shape[1] / 4).all()
    assert empty != "k_len" or not out.any()


def test_blocks_that_are_ruled_out_are_not_read(qkv, place):
    """A value that is read shows its NaN, even under a weight of zero."""
    q, k, v = qkv(256, 256, 1, 1, batch=1)
    v[:, [0, 255]] = torch.nan
    assert attn.attention(q, k, v, causal=True, window=32)[:, 128:192].isfinite().all()
    assert attn.attention(q, k, v, mask=place(torch.arange(256) // 64 == 2)).isfinite().all()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("lengths", "dim", "spread"),
    [
        ((64, 128), 64, 2),
        *(
            pytest.param(*each, marks=pytest.mark.gpu)
            for each in itertools.product([(1, 2000), (1024, 1024), (333, 777), (256, 8192)], [64, 128, 256], [1, 4])
        ),
    ],
    ids=str,
)
@pytest.mark.not_for_sanitizer  # under racecheck, the GPU has faulted while running SDPA
def test_error_is_at_most_twice_pytorchs(lengths, dim, spread, dtype, qkv, exact):
    """`attention` is held to SDPA, and `attention_with_probs` to the eager formula, which also has probabilities."""
    q, k, v = qkv(*lengths, dim=dim, v_dim=dim, dtype=dtype, batch=32 if lengths[0] == 1 else 1)
    q *= spread
    out, probs = exact(q, k, v)
    by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)
    eager_probs = (by_head[0] @ by_head[1].mT * dim**-0.5).softmax(-1)
    eager = (eager_probs @ by_head[2]).transpose(1, 2)
    ours = attn.attention(q, k, v), *attn.attention_with_probs(q, k, v)
    for result, theirs, truth in zip(ours, (sdpa, eager, eager_probs), (out, out, probs), strict=True):
        error, their_error = ((each.cpu() - truth).abs() for each in (result, theirs))
        assert error.mean() <= 2 * their_error.mean()
        assert error.max() <= 2 * their_error.max()
    assert (ours[1].cpu() - out).abs().mean() <= 2 * (sdpa.cpu() - out).abs().mean()
