"""Gradients through the output, the probabilities and each stage, against float64."""

from functools import partial

import numpy as np
import pytest
import torch

import triton_attn_unfused as attn
from testkit.gradients import TOLERANCE, assert_near, gradients
from triton_attn_unfused import _chunked_backward
from triton_attn_unfused.compat import self_attention_compute_using_triton


def stages(q, k, v, *, scale=None, backend="triton", **options):
    probs = attn.softmax(attn.scores(q, k, scale=scale, backend=backend), **options, backend=backend)
    return attn.weighted_sum(probs, v, backend=backend), probs


@pytest.fixture
def inputs(qkv, place):
    def make(q_len, k_len, mask_shape, dtype=torch.float32):
        mask = place(torch.randn(mask_shape).masked_fill(torch.rand(mask_shape) < 0.2, -torch.inf).to(dtype))
        return [each.requires_grad_() for each in (*qkv(q_len, k_len, 4, 2, 24, 8, dtype, batch=1), mask)]

    return make


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("function", [attn.attention_with_probs, stages], ids=["whole", "stages"])
def test_q_k_v_and_mask_through_both_results(function, dtype, backend, inputs, exact):
    *tensors, mask = leaves = inputs(20, 16, (20, 16), dtype)  # the first queries see no key
    options = {"mask": mask, "causal": True, "scale": -0.3}
    found = gradients(function(*tensors, **options, backend=backend), leaves)
    assert_near(found, gradients(exact(*tensors, **options), leaves))


@pytest.mark.parametrize(
    ("mask_shape", "bounds", "used"),
    [
        ((4, 21, 70), {"causal": True, "window": 9}, (0, 1)),
        ((70,), {}, (0,)),
        ((21, 70), {"causal": True, "window": 30}, (0,)),
        ((1, 1, 21, 70), {"causal": True}, (1,)),
    ],
    ids=str,
)
def test_every_option_in_chunks(mask_shape, bounds, used, backend, inputs, exact, place, monkeypatch):
    monkeypatch.setattr(_chunked_backward, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(_chunked_backward, "MIN_CHUNK_QUERIES", 13)
    *tensors, mask = leaves = inputs(21, 70, mask_shape)
    options = {
        "mask": mask,
        "alibi": place(torch.rand(4) / 8),
        "softcap": 1.5,
        "sinks": place(torch.randn(4)).requires_grad_(),
        **bounds,
    }
    if used == (0,):
        results = [attn.attention(*tensors, **options, backend=backend)]
    else:
        results = attn.attention_with_probs(*tensors, **options, backend=backend)
    expected, leaves = exact(*tensors, **options), [*leaves, options["sinks"]]
    assert_near(results[:1], [expected[0].to(results[0])])  # the gradients are recomputed, and do not show it
    assert_near(gradients(results, leaves, used), gradients(expected, leaves, used))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_option_of_the_stages(dtype, backend, inputs, exact, place):
    *tensors, mask = inputs(9, 30, (9, 30), dtype)
    sinks = place(torch.randn(4) - 5).requires_grad_()  # with a share that 16-bit probabilities would not show
    options = {
        "mask": mask,
        "causal": True,
        "window": 12,
        "alibi": place(torch.rand(4)),
        "softcap": 1.5,
        "sinks": sinks,
    }
    probs = attn.softmax(attn.scores(*tensors[:2], backend=backend), **options, dtype=dtype, backend=backend)
    leaves = [*tensors[:2], mask, sinks]
    assert_near(gradients([probs], leaves), gradients(exact(*tensors, **options)[1:], leaves))


@pytest.mark.parametrize(
    "function", [attn.attention_with_probs, stages, attn.attention], ids=["whole", "stages", "fused"]
)
def test_a_sink_level_with_the_only_key(function, backend, device):
    zero, sinks = torch.zeros(1, 1, 1, 16, device=device), torch.zeros(1, device=device, requires_grad=True)
    function(zero, zero, zero + 1, sinks=sinks, backend=backend)[0].sum().backward()
    assert sinks.grad.item() == -4


@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "mask"])
def test_one_input_alone(index, backend, inputs, exact):
    *tensors, mask = given = [each.requires_grad_(i == index) for i, each in enumerate(inputs(3, 5, (3, 5)))]
    expected = gradients(exact(*tensors, mask=mask), [given[index]], [0])
    for out in attn.attention(*tensors, mask=mask, backend=backend), stages(*tensors, mask=mask, backend=backend)[0]:
        assert_near(gradients([out], [given[index]], [0]), expected)


def test_what_passes_between_the_stages_can_be_edited_and_differentiated(backend, place):
    def run(module, **how):
        scores = module.scores(q, q, dtype=torch.float16, **how)
        scores[..., 0] -= 1
        probs = module.softmax(scores, **how)
        return gradients([module.weighted_sum(probs * gate, q, **how).mul_(2)], [q, scores, probs, gate], [0])

    q, gate = place(torch.randn(1, 6, 1, 8).half()).requires_grad_(), place(torch.rand(6)).requires_grad_()
    assert_near(run(attn, backend=backend), run(attn.reference))


@pytest.mark.parametrize("way", ["triton", "torch", "reference"])
def test_the_outputs_gradient_passes_through_the_probabilities(way, qkv):
    attend = (
        attn.reference.attention_with_probs if way == "reference" else partial(attn.attention_with_probs, backend=way)
    )
    q, k, v = (each.requires_grad_() for each in qkv(3, 5, dtype=torch.float32, batch=1))
    out, probs = attend(q, k, v)
    found = torch.autograd.grad(out.mul_(2).sum(), probs)
    assert_near(found, [2 * v.sum(3).transpose(1, 2)[:, :, None].expand(probs.shape)])


def test_softmax_of_long_rows(backend, place):
    scores = place(torch.randn(1, 1, 2, 9000)).requires_grad_()
    found = gradients([attn.softmax(scores, backend=backend)], [scores], [0])
    assert_near(found, gradients([scores.double().softmax(-1)], [scores], [0]))


@pytest.mark.parametrize("function", [attn.attention_with_probs, stages], ids=["whole", "stages"])
def test_entropy_of_a_causal_map_has_a_finite_gradient(function, backend, qkv, exact):
    q, k, v = (each.requires_grad_() for each in qkv(5, 5, dtype=torch.float32, batch=1))
    found = torch.autograd.grad(torch.special.entr(function(q, k, v, causal=True, backend=backend)[1]).sum(), (q, k))
    probs = exact(q, k, v, causal=True)[1]
    assert_near(found, torch.autograd.grad(torch.special.entr(probs[probs > 0]).sum(), (q, k)))


@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len", "heads"])
@pytest.mark.parametrize("function", [attn.attention_with_probs, stages], ids=["whole", "stages"])
def test_empty_inputs(function, empty, backend, qkv):
    leaves = [each.requires_grad_() for each in qkv(**{"q_len": 3, "k_len": 3, empty: 0})]
    assert_near(gradients(function(*leaves, backend=backend), leaves), [torch.zeros_like(each) for each in leaves])


def test_the_drop_in_names(place):
    qkv, alibi = place(torch.randn(1, 5, 24)).requires_grad_(), place(torch.rand(1))
    with torch.inference_mode():
        alibi = alibi.clone()
    outs = [self_attention_compute_using_triton(qkv, None, None, alibi, 0.3, 8, True, flash) for flash in (False, True)]
    assert_near(*(gradients([out], [qkv], [0]) for out in outs))


@pytest.mark.parametrize(
    "function", [attn.attention_with_probs, stages, attn.attention], ids=["whole", "stages", "fused"]
)
@pytest.mark.parametrize("names", ["alibi sinks", "mask", "k v"])
def test_inputs_from_inference_mode(names, function, backend, qkv, place):
    q, k, v = qkv(3, 5, dtype=torch.float32, batch=1)
    given = {"k": k, "v": v, "mask": place(torch.randn(3, 5)), "alibi": place(torch.rand(2)), "sinks": k[0, 0, :, 0]}
    with torch.inference_mode():
        cached = given | {name: given[name].clone() for name in names.split()}
    q.requires_grad_()
    assert_near(*(gradients(function(q, **each, backend=backend), [q]) for each in (cached, given)))


def test_a_broadcast_mask_from_inference_mode_still_hides_nan(backend, qkv, device):
    q, k, v = qkv(3, 5, dtype=torch.float32, batch=1)
    k[:, 4] = v[:, 4] = torch.nan
    with torch.inference_mode():
        mask = (torch.arange(5, device=device) < 4).expand(1, 2, 3, 5)
    out = attn.attention(q.requires_grad_(), k, v, mask=mask, backend=backend)
    assert_near(gradients([out], [q]), gradients([attn.reference.attention(q, k[:, :4], v[:, :4])], [q]))


@pytest.mark.core
def test_compiled_with_slopes_and_sinks_from_inference_mode(trace, place):
    def call(x, alibi, sinks):
        options = {"alibi": alibi, "sinks": sinks}
        return attn.attention(x, x, x, **options) + attn.attention_with_probs(x, x, x, **options)[0]

    x, per_head = place(torch.randn(1, 5, 2, 8)).clone().requires_grad_(), place(torch.rand(2, 2))
    with torch.inference_mode():
        cached = [each.clone() for each in per_head]
    assert_near(gradients([trace(call)(x, *cached)], [x]), gradients([call(x, *per_head)], [x]))


@pytest.mark.core
def test_torch_compile(trace, place):
    def both(x, mask):
        options = {"mask": mask, "causal": True}
        out, probs = attn.attention_with_probs(x, x, x, **options, window=4)
        fused = attn.attention(x, x, x, sinks=x[0, 0, :, 0]).mul_(2)
        return out + fused + stages(x, x, x, **options)[0], probs

    compiled = trace(both)
    for length in (5, 7):
        leaves = [place(torch.randn(shape)).clone().requires_grad_() for shape in [(1, length, 2, 8), (length,)]]
        with torch._dynamo.config.patch(error_on_recompile=length > 5):
            assert_near(gradients(compiled(*leaves), leaves), gradients(both(*leaves), leaves))


@pytest.mark.core
@pytest.mark.parametrize("strict", [False, True])
def test_export_is_refused_where_it_would_lose_a_gradient(strict, device):
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return attn.attention(y, y, y, causal=True)

    model, x = Model(16, 16, device=device), torch.randn(1, 3, 2, 16, device=device)
    with pytest.raises(Exception, match=r"export would lose this gradient|Observed exception"):  # as dynamo 2.8 has it
        torch.export.export(model, (x,), strict=strict)
    with torch.no_grad():
        torch.testing.assert_close(torch.export.export(model, (x,), strict=strict).module()(2 * x), model(2 * x))


def test_a_residual_block_under_vmap_raises_in_backward(backend, device):
    weight, (xs, (k, v)) = (
        torch.ones(8, device=device, requires_grad=True),
        torch.randn(2, 2, 1, 3, 2, 8, device=device),
    )

    def block(x):
        return x * weight + attn.attention(x * weight, k, v, backend=backend)

    found = torch.vmap(block)(xs)
    torch.testing.assert_close(found, torch.stack([block(x) for x in xs]))
    with pytest.raises(RuntimeError, match=r"use triton_attn_unfused\.reference, whose form of this operation"):
        found.sum().backward()


@pytest.mark.parametrize("function", [attn.attention_with_probs, stages], ids=["whole", "stages"])
def test_a_numpy_scale_under_torch_compile(function, trace, place):
    def call(x, factor):
        return function(x, x, x, scale=factor / np.sqrt(x.shape[3] * 2), backend="triton")

    compiled = trace(call)
    for factor in (1, np.float64(3), np.float64(0.5)):
        x = place(torch.randn(1, 5, 2, 8)).clone().requires_grad_()
        with torch.no_grad():
            assert_near(compiled(x, factor), call(x, factor))
        assert_near(gradients(compiled(x, factor), [x]), gradients(call(x, factor), [x]))
