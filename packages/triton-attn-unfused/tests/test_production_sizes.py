"""Dense attention at the sizes that choose the larger tiles, and the memory that it takes there."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import with_peak_memory
from testkit.gradients import gradients

pytestmark = pytest.mark.gpu


def assert_near(found, expected, share):
    assert ((found - expected).float().norm(dim=-1) <= share * expected.float().norm(dim=-1) + 1e-5).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),  # batch, q_len, k_len, heads, kv_heads, dim
    [
        ((1, 16384, 16384, 1, 1, 64), torch.float16),
        ((70000, 6, 6, 2, 2, 16), torch.float16),
        ((4, 1024, 1024, 32, 8, 128), torch.bfloat16),
        ((3, 1000, 1001, 28, 4, 96), torch.float16),
        ((8, 500, 528, 8, 4, 256), torch.float16),
        ((1, 1, 131072, 32, 8, 128), torch.float16),
        ((1, 70, 20000, 4, 1, 128), torch.float16),
        ((8, 512, 512, 8, 8, 128), torch.float32),
        ((8, 500, 512, 8, 8, 64), torch.float32),
        ((8, 577, 577, 12, 12, 64), torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["plain", "causal", "window", "padded", "boolean", "additive"])
def test_against_the_reference(shape, dtype, kind, device):
    batch, q_len, k_len, heads, kv_heads, dim = shape
    q = torch.randn(batch, q_len, heads, dim, dtype=dtype, device=device)
    k, v = torch.randn(2, batch, k_len, kv_heads, dim, dtype=dtype, device=device)
    starts = torch.randint(k_len, (batch, 1, 1, 1), device=device)
    options = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"causal": True, "window": k_len // 3, "sinks": torch.randn(heads, device=device)},
        "padded": {"mask": torch.arange(k_len, device=device) >= starts, "causal": True},
        "boolean": {"mask": torch.rand(q_len, k_len, device=device) < 0.8, "causal": True, "window": k_len // 2},
        "additive": {"mask": torch.randn(q_len, k_len, device=device)},
    }[kind]
    out, probs = attn.attention_with_probs(q, k, v, **options, backend="torch")
    share = max(3 * torch.finfo(dtype).eps, 1e-5)
    assert_near(attn.attention(q, k, v, **options), out, share)
    for found, expected in zip(attn.attention_with_probs(q, k, v, **options), (out, probs), strict=True):
        assert_near(found, expected, share)
    assert_near(attn.key_mass(q, k, **options), attn.key_mass(q, k, **options, backend="torch"), 1e-4)
    assert_near(attn.weighted_sum(attn.softmax(attn.scores(q, k), **options), v), out, share)
    stats = (attn.row_stats(q, k, **options, backend=backend) for backend in ("triton", "torch"))
    torch.testing.assert_close(*stats, atol=1e-4, rtol=1e-4)
    leaves = [each.requires_grad_() for each in (q, k, v, options.get("sinks")) if each is not None]
    found, expected = (
        gradients([attn.attention(q, k, v, **options, backend=way)], leaves) for way in ("triton", "torch")
    )
    for grad, truth in zip(found, expected, strict=True):
        assert_near(grad.flatten(), truth.flatten(), 2 * share)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(32, 512, 12, 64), (2, 2048, 32, 128), (1, 8192, 40, 128)], ids=str)
@pytest.mark.allocator
def test_probabilities_take_no_memory_but_their_own(shape, device):
    """The last has more than 2^31 of them."""
    q, k, v = torch.randn(3, *shape, dtype=torch.float16, device=device)
    (out, probs), peak = with_peak_memory(lambda: attn.attention_with_probs(q, k, v, causal=True))
    assert peak <= 1.01 * (out.nbytes + probs.nbytes)
    last = attn.attention_with_probs(*(x[-1:, :, -1:] for x in (q, k, v)), causal=True, backend="torch")[1]
    assert_near(probs[-1:, -1:], last, 2e-3)


@pytest.mark.allocator
def test_131072_tokens_in_linear_memory(device):
    q, k, v = torch.randn(3, 1, 131072, 2, 64, dtype=torch.float16, device=device)
    for function, tensors in [(attn.key_mass, (q, k)), (attn.attention, (q, k, v))]:
        result, peak = with_peak_memory(lambda f=function, x=tensors: f(*x, causal=True))
        assert peak <= 3 * result.nbytes
        assert_near(result, function(*tensors, causal=True, backend="torch"), 3e-3)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.allocator
def test_the_chunked_backward_pass_is_as_exact_as_pytorchs_in_the_memory_it_states(dtype, device):
    def gradients(attend, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in qkv.unbind()]
        return torch.autograd.grad(attend(*leaves), leaves, out_grad.to(dtype))

    def sdpa(*tensors):
        by_head = [each.transpose(1, 2) for each in tensors]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

    qkv = torch.randn(3, 1, 16384, 8, 64, dtype=dtype, device=device)  # its probabilities would be 8 GiB in float32
    out_grad, bias = torch.randn_like(qkv[0]), torch.zeros(16384, device=device, requires_grad=True)
    ours, peak = with_peak_memory(lambda: gradients(lambda *x: attn.attention(*x, mask=bias, causal=True), dtype))
    assert peak <= 1.5 * 2**30 + 4 * qkv.nbytes
    for found, theirs, truth in zip(ours, gradients(sdpa, dtype), gradients(sdpa, torch.float32), strict=True):
        assert (found - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.allocator
def test_the_sparse_backward_pass_copies_no_rows(device):
    def run(backend):
        return torch.autograd.grad(
            attn.sparse_attention(q, cache, cache[:, :512], slots, backend=backend)[0], [q, cache], q[..., :512]
        )

    q, cache = (
        torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in [(512, 64, 576), (8192, 576)]
    )
    slots = torch.randint(-1, 8192, (512, 2048), device=device)  # whose rows would take 1.1 GiB
    found, peak = with_peak_memory(lambda: run("triton"))
    assert peak <= 5 * (q.nbytes + cache.nbytes)
    for grad, truth in zip(found, run("torch"), strict=True):
        assert_near(grad, truth, 2e-2)


def attend_to_the_last_keys(q, keys, backend):
    return attn.attention(q[None], keys[None], keys[None], causal=True, window=32, backend=backend)[0]


def attend_to_the_last_slots(q, keys, backend):
    slots = torch.arange(len(keys) - 32, len(keys), device=q.device).expand(len(q), -1)
    return attn.sparse_attention(q, keys, keys, slots, backend=backend)[0]


@pytest.mark.large
@pytest.mark.parametrize("attend", [attend_to_the_last_keys, attend_to_the_last_slots])
def test_a_gradient_of_more_than_2_to_the_31_elements(attend, device):
    def gradient(keys, backend):
        return torch.autograd.grad(attend(q, keys.requires_grad_(), backend), keys, q)[0]

    q, last = (torch.randn(count, 8, 64, dtype=torch.bfloat16, device=device) for count in (2, 64))
    found = gradient(torch.cat([last.new_zeros(1, 8, 64).expand(2**22, -1, -1), last]), "triton")
    assert_near(found[-64:].flatten(), gradient(last, "torch").flatten(), 2e-2)
