"""The backward pass of `attention` where no mask wants a gradient, which the Triton back end fuses."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import triton_attn_unfused as attn
from testkit.buffers import LAYOUTS, assert_same_bits, spread_past_int32, with_peak_memory
from testkit.examples import core_cases
from testkit.gradients import TOLERANCE, assert_near, gradients


@pytest.fixture(autouse=True)
def _never_in_chunks(monkeypatch):
    monkeypatch.delattr("triton_attn_unfused._attention.chunked_gradients")


@pytest.fixture
def check(exact):
    def compare(q, k, v, **options):
        leaves = [each.requires_grad_() for each in (q, k, v, options.get("sinks")) if each is not None]
        found = gradients([attn.attention(q, k, v, **options, backend="triton")], leaves)
        assert_near(found, gradients(exact(q, k, v, **options)[:1], leaves))

    return compare


@pytest.mark.parametrize("dtype", core_cases(TOLERANCE, torch.float16), ids=str)
def test_every_option(dtype, qkv, place, check):
    mask = torch.randn(2, 4, 37, 70).masked_fill(torch.rand(37, 70) < 0.2, -torch.inf).to(dtype)
    tensors = {"mask": place(mask), "alibi": place(torch.rand(4) / 8), "sinks": place(torch.randn(4))}
    check(*qkv(37, 70, 4, 2, 24, 8, dtype), causal=True, window=30, softcap=1.5, scale=-0.3, **tensors)


@pytest.mark.parametrize(
    ("q_len", "k_len", "options"),
    [
        (150, 150, {"causal": True}),
        (128, 128, {}),
        (45, 131, {}),
        (90, 20, {"causal": True}),  # the first queries see no key
        (5, 200, {"causal": True, "window": 7}),  # and here no query sees the first keys
        (140, 140, {"causal": True, "window": 1}),
        (1, 700, {}),  # whose forward pass is split
    ],
    ids=str,
)
def test_lengths(q_len, k_len, options, qkv, check, place):
    check(*qkv(q_len, k_len, 3, 1, 64, 64, batch=1), **options, sinks=place(torch.randn(3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("dim", "v_dim"), [(1, 3), (128, 128), (192, 128), (40, 300), (576, 512)])
def test_widths(dim, v_dim, dtype, qkv, check):
    check(*qkv(19, 35, 1, 1, dim, v_dim, dtype, batch=1), causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_the_inputs_and_of_the_outputs_gradient(layout, place, exact):
    q, k, v, out_grad = (place(each, layout) for each in torch.randn(4, 2, 9, 2, 64).half())
    leaves, mask = [each.requires_grad_() for each in (q, k, v)], place(torch.rand(2, 2, 9, 9) < 0.8, layout)
    found = torch.autograd.grad(attn.attention(*leaves, mask=mask, backend="triton"), leaves, out_grad)
    assert_near(found, torch.autograd.grad(exact(*leaves, mask=mask)[0], leaves, out_grad.cpu().double()))


@pytest.mark.large
def test_offsets_past_int32(device, exact):
    tensors = torch.randn(4, 3, 3, 3, 8).half()
    leaves = [each.clone().requires_grad_() for each in tensors[:3]]
    expected = torch.autograd.grad(exact(*leaves)[0], leaves, tensors[3].double())
    for index in range(4):
        for axis in range(4):
            given = [*tensors.to(device)]
            given[index] = spread_past_int32(tensors[index], axis, device)
            leaves = [each.detach().requires_grad_() for each in given[:3]]
            found = torch.autograd.grad(attn.attention(*leaves, backend="triton"), leaves, given[3])
            assert_near([each.cpu() for each in found], expected)
            del given, leaves
            torch.cuda.empty_cache()


@pytest.mark.parametrize("additive", [False, True], ids=["boolean", "additive"])
def test_nan_behind_a_padding_mask_never_shows(additive, qkv, place, exact):
    leaves, key = [each.requires_grad_() for each in qkv(20, 150, dim=64, v_dim=64)], torch.arange(150)
    mask = torch.stack([(key < 60) & (key != 7), key > 100])[:, None, None]
    expected = gradients(exact(*leaves, mask=mask)[:1], leaves)
    for each in leaves[1:]:
        each.data[~mask[:, 0, 0]] = torch.nan
    out = attn.attention(*leaves, mask=place(mask.float().log() if additive else mask), softcap=1e4, backend="triton")
    assert_near(gradients([out], leaves), expected)


def test_a_row_masked_by_the_least_float_spreads_evenly_as_in_pytorch(qkv, place):
    q, k, v = qkv(3, 40, dtype=torch.float32)
    mask = place(torch.full([3, 40], torch.finfo().min))
    attn.attention(q, k, v.requires_grad_(), mask=mask, backend="triton").sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 3 / 40))


def test_a_query_with_nothing_to_attend_passes_no_nan_to_q_or_k(qkv, place):
    (q, k, v), mask = qkv(4, 4, dtype=torch.float32), place(torch.arange(4) > 0)
    out = attn.attention(q.requires_grad_(), k.requires_grad_(), v, mask=mask, causal=True, backend="triton")
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.square().sum(3).sqrt().sum(), [q, k]))


def test_batched_gradients(qkv):
    q, k, v = qkv(2, 3, batch=1)
    out = attn.attention(q.requires_grad_(), k, v, backend="triton")
    out_grads = torch.stack([torch.randn_like(out) for _ in range(2)])
    expected = [torch.autograd.grad(out, q, each, retain_graph=True)[0] for each in out_grads]
    assert_near(torch.autograd.grad(out, q, out_grads, is_grads_batched=True)[0], expected)


def test_huge_logits_and_sinks_give_finite_gradients(qkv, place):
    leaves = [each.requires_grad_() for each in (*qkv(20, 20, dtype=torch.float32), place(torch.tensor([3e38, -3e38])))]
    out = attn.attention(*leaves[:3], sinks=leaves[3], scale=1e12, softcap=None, backend="triton")
    assert all(grad.isfinite().all() for grad in gradients([out], leaves))


@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len", "heads", "v_dim"])
def test_empty_inputs(empty, qkv, place):
    q, k, v = qkv(**{"q_len": 3, "k_len": 3, empty: 0})
    leaves = [each.requires_grad_() for each in (q, k, v, place(torch.ones(q.shape[2])))]
    found = gradients([attn.attention(q, k, v, sinks=leaves[3], backend="triton")], leaves)
    assert_near(found, [torch.zeros_like(each) for each in leaves])


def test_the_output_may_be_changed_in_place(qkv, exact):
    leaves = [each.requires_grad_() for each in qkv(3, 5)]
    found = gradients([attn.attention(*leaves, backend="triton").mul_(2)], leaves)
    assert_near(found, gradients([exact(*leaves)[0] * 2], leaves))


def _errors(attend, tensors, expected):
    leaves = [each.detach().requires_grad_() for each in tensors]
    return [
        (grad.double() - truth).norm()
        for grad, truth in zip(gradients([attend(*leaves)], leaves), expected, strict=True)
    ]


@pytest.mark.gpu
@pytest.mark.not_for_sanitizer
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "dim", "spread"), [(500, 64, 1), (2048, 128, 1), (2048, 128, 3), (1024, 256, 1)])
def test_the_error_is_at_most_twice_that_of_sdpa(length, dim, spread, causal, dtype, device):
    def sdpa(*tensors):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), is_causal=causal).transpose(1, 2)

    tensors = (spread * torch.randn(3, 2, length, 8, dim, device=device)).to(dtype)
    doubles = [each.double().requires_grad_() for each in tensors]
    expected = gradients([sdpa(*doubles)], doubles)
    ours = _errors(lambda *leaves: attn.attention(*leaves, causal=causal), tensors, expected)
    for error, allowed in zip(ours, _errors(sdpa, tensors, expected), strict=True):
        assert error <= 2 * allowed


@pytest.mark.gpu
@pytest.mark.allocator
def test_memory_is_linear_and_results_repeat(device):
    leaves = [each.requires_grad_() for each in torch.randn(3, 1, 32768, 4, 128, dtype=torch.bfloat16, device=device)]
    out_grad = torch.randn_like(leaves[0])
    first, peak = with_peak_memory(lambda: torch.autograd.grad(attn.attention(*leaves, causal=True), leaves, out_grad))
    assert peak < 5.2 * out_grad.nbytes  # the output, its copy, the gradients
    for pair in zip(first, torch.autograd.grad(attn.attention(*leaves, causal=True), leaves, out_grad), strict=True):
        assert_same_bits(*pair)
