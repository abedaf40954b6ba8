import pytest
import torch
from torch.autograd import forward_ad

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
        ({"sinks": (4, 1)}, r"sinks must have shape \[4\]"),
        ({"window": 3}, "window must come with causal=True"),
        ({"window": 0, "causal": True}, "window must be at least 1"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"softcap": torch.inf}, "softcap must be finite"),
        ({"dropout": 1.5}, "dropout must be from 0 to 1"),
        ({"dropout": torch.nan}, "dropout must be from 0 to 1"),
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
    ("function", "names"),
    [
        (attn.attention, "alibi out"),
        (attn.attention_with_probs, "alibi"),
        (attn.key_mass, "q k mask alibi sinks"),
        (attn.row_stats, "q k mask alibi sinks"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(function, names, backend, device):
    for name in names.split():
        given = {
            each: torch.ones(1, 2, 2, 2, device=device) for each in ["q", "k", "v"][: 2 + ("k" not in names.split())]
        }
        given[name] = torch.ones([2] if name in ("alibi", "sinks") else [1, 2, 2, 2], device=device, requires_grad=True)
        with torch.no_grad():
            assert function(**given, backend=backend)[0].isfinite().all()
        with pytest.raises(ValueError, match=f"{name} must not require grad"):
            function(**given, backend=backend)


def test_out_is_refused_when_an_input_requires_grad(backend, device):
    q, out = torch.ones(1, 2, 2, 2, device=device, requires_grad=True), torch.zeros(1, 2, 2, 2, device=device)
    with pytest.raises(ValueError, match="out must be None when an input requires grad"):
        attn.attention(q, q, q, out=out, backend=backend)
    assert not out.any()


@pytest.mark.parametrize(
    ("function", "count"), [(attn.scores, 2), (attn.softmax, 1), (attn.weighted_sum, 2), (attn.attention, 3)]
)
def test_other_derivatives_are_refused_and_the_reference_has_them(function, count, backend, device):
    x, reference = torch.rand(1, 2, 2, 2, device=device, requires_grad=True), getattr(attn.reference, function.__name__)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(function(*[x] * count, backend=backend).sum(), x, create_graph=True)
    assert torch.autograd.grad(reference(*[x] * count).square().sum(), x, create_graph=True)[0].requires_grad
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.rand_like(x))
        with pytest.raises(ValueError, match="no forward-mode tangent"):
            function(*[dual] * count, backend=backend)
        assert forward_ad.unpack_dual(reference(*[dual] * count)).tangent.any()
