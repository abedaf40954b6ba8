import pytest
import torch

from triton_attn_unfused import reference
from triton_attn_unfused.compat import self_attention_compute_using_triton, self_attention_forward_without_fusion


def test_forward_without_fusion(place):
    (q, k, v), mask = (place(x) for x in torch.randn(3, 2, 5, 3, 16)), place(torch.randn(2, 1, 5, 5))
    result = self_attention_forward_without_fusion(q=q, k=k, v=v, input_mask=mask, scale=1)
    torch.testing.assert_close(result, reference.attention(q, k, v, mask=mask, scale=1.0).view(2, 5, 48))


@pytest.mark.parametrize("use_flash", [False, True])
@pytest.mark.parametrize("triangular", [False, True])
def test_packed_qkv_with_past_and_alibi(triangular, use_flash, place):
    q, k, v = torch.randn(3, 2, 9, 3, 16)
    mask, alibi = torch.randn(2, 1, 1, 9), torch.rand(3)
    result = self_attention_compute_using_triton(
        qkv=place(torch.cat([x[:, 5:].flatten(2) for x in (q, k, v)], dim=2)),
        input_mask=place(mask),
        layer_past=(place(k[:, :5]), place(v[:, :5])),
        alibi=place(alibi),
        scale=0.3,
        head_size=16,
        triangular=triangular,
        use_flash=use_flash,
    )
    expected = reference.attention(q[:, 5:], k, v, mask=mask, alibi=alibi, scale=0.3, causal=triangular)
    torch.testing.assert_close(result.cpu(), expected.flatten(2))


@pytest.mark.parametrize("use_flash", [False, True])
def test_triangular(use_flash, place):
    qkv = place(torch.tensor([[[0.0, 0.0, 1.0], [0.0, 0.0, 2.0]]]))
    result = self_attention_compute_using_triton(qkv, None, None, None, 1.0, 1, True, use_flash)
    assert result.flatten().tolist() == [1, 1.5]


def test_refusals(place):
    qkv = place(torch.zeros(1, 2, 12))
    with pytest.raises(ValueError, match="divisible by 3"):
        self_attention_compute_using_triton(qkv, None, None, None, 1.0, 3)
    with pytest.raises(TypeError, match="input_mask must be"):
        self_attention_compute_using_triton(qkv, place(torch.ones(2, 2, dtype=torch.bool)), None, None, 1.0, 4)
    with pytest.raises(ValueError, match=r"layer_past\[0\] must have shape"):
        self_attention_compute_using_triton(qkv, None, (qkv, qkv), None, 1.0, 4)
    with pytest.raises(TypeError, match="layer_past must be None or a pair"):
        self_attention_compute_using_triton(qkv, None, 3, None, 1.0, 4)
    with pytest.raises(ValueError, match="input_mask must broadcast"):
        self_attention_compute_using_triton(qkv, place(torch.ones(3, 3)), None, None, 1.0, 4)


@pytest.mark.parametrize("use_flash", [False, True])
def test_traces(use_flash, device, trace):
    mask, alibi = torch.randn(5, 5, device=device), torch.rand(2, device=device)
    arguments = torch.randn(2, 5, 96, device=device), mask, None, alibi, 0.3, 16, True, use_flash
    function = self_attention_compute_using_triton
    torch.testing.assert_close(trace(function)(*arguments), function(*arguments))
