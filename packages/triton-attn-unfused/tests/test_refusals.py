import pytest
import torch

import triton_attn_unfused as attn


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": (1, 5, 3, 8), "v": (1, 5, 3, 8)}, "k must have a number of heads that divides the 4 query heads, got 3"),
        ({"k": (1, 5, 2, 9)}, r"k must have shape \[1, k_len, kv_heads, 8\]"),
        ({"v": (1, 6, 2, 8)}, r"v must have shape \[1, 5, 2, v_dim\]"),
        ({"q": (1, 3, 4, 577), "k": (1, 5, 2, 577)}, "q must have a dim of at most 576, got 577"),
        ({"v": (1, 5, 2, 577)}, "v must have a dim of at most 576"),
        ({"k": (1, 2**30 + 1, 2, 8)}, "k must have a length of at most"),
        ({"mask": (2, 1, 3, 5)}, "mask must broadcast"),
        ({"mask": (3, 4)}, "mask must broadcast"),
        ({"alibi": (2,)}, r"alibi must have shape \[4\]"),
        ({"scale": torch.nan}, "scale must be finite"),
        ({"scale": 1e39}, "scale must be finite"),
    ],
)
def test_bad_shapes_and_values(change, message, backend, device):
    given = {"q": (1, 3, 4, 8), "k": (1, 5, 2, 8), "v": (1, 5, 2, 8)} | change
    one, out = torch.ones((), device=device), torch.zeros(1, 3, 4, 8, device=device)
    arguments = {name: one.expand(value) if isinstance(value, tuple) else value for name, value in given.items()}
    with pytest.raises(ValueError, match=message):
        attn.attention(**arguments, out=out, backend=backend)
    assert not out.any()


@pytest.mark.parametrize(
    ("function", "count"), [(attn.scores, 2), (attn.softmax, 1), (attn.weighted_sum, 2), (attn.attention, 3)]
)
def test_results_are_never_silently_detached(function, count, backend, device):
    for index in range(count):
        tensors = [torch.ones(1, 2, 2, 2, device=device, requires_grad=i == index) for i in range(count)]
        with torch.no_grad():
            assert function(*tensors, backend=backend).isfinite().all()
        with pytest.raises(ValueError, match="must not require grad"):
            function(*tensors, backend=backend)


def test_the_reference_that_the_refusal_points_to_is_differentiable():
    q, k, v = (torch.randn(1, 5, 2, 8, requires_grad=True) for _ in range(3))
    ours = attn.reference.attention(q, k, v, causal=True)
    theirs = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (ours, theirs)))
