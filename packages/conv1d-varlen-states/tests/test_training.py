"""`varlen_conv1d`, and the gradients of it and of `last_states`."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from conv1d_varlen_states import causal_conv1d, last_states, reference, varlen_conv1d
from testkit.buffers import assert_same_bits

TOTALS = [2, 3, 5, 5, 9, 40]  # short, empty and long sequences, between tokens that are in none
LEAVES = ("x", "weight", "bias", "initial_states")


def random_call(dim=6, width=4, dilation=1, dtype=torch.float32, totals=TOTALS, continued=True):
    shapes = (totals[-1] + 2, dim), (dim, width), (dim,), (len(totals) - 1, dim, (width - 1) * dilation)
    leaves = {name: torch.randn(shape).to(dtype) for name, shape in zip(LEAVES[: 3 + continued], shapes, strict=False)}
    return leaves | {"cu_seqlens": torch.tensor(totals), "dilation": dilation}


def with_gradients(function, call, grad, move, **options):
    """The result, then the gradient of each leaf."""
    call = {name: move(value) if torch.is_tensor(value) else value for name, value in call.items()}
    leaves = [call[name].requires_grad_() for name in LEAVES if name in call]
    result = function(**call, **options)
    return [each.detach().cpu() for each in (result, *torch.autograd.grad(result, leaves, move(grad)))]


def in_float64(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def one_by_one(x, cu_seqlens, weight, bias, dilation, activation, initial_states=None):
    out = torch.zeros_like(x)
    for sequence, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        if start < end:
            zeros = x.new_zeros(x.shape[1], (weight.shape[1] - 1) * dilation)
            tokens = torch.cat([zeros if initial_states is None else initial_states[sequence], x[start:end].T], 1)
            total = torch.nn.functional.conv1d(tokens, weight[:, None], bias, dilation=dilation, groups=len(weight)).T
            out[start:end] = torch.nn.functional.silu(total) if activation else total
    return out


def assert_close_to_float64(outcome, expected):
    for actual, wanted in zip(outcome, expected, strict=True):
        floor = 2e-6 * wanted.abs().max() if wanted.numel() else 0
        torch.testing.assert_close(actual.double(), wanted, rtol=max(torch.finfo(actual.dtype).eps, 1e-5), atol=floor)


@pytest.mark.parametrize("continued", [False, True])
@pytest.mark.parametrize(
    ("dim", "width", "dilation", "dtype", "activation"),
    [
        pytest.param(72, 4, 1, torch.bfloat16, "silu", marks=pytest.mark.core),
        (7, 2, 1, torch.float16, None),
        (3, 1, 1, torch.float32, "swish"),
        (5, 3, 5, torch.float32, "silu"),
        pytest.param(300, 16, 1, torch.float32, "silu", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_against_float64(dim, width, dilation, dtype, activation, continued, backend, place):
    call = random_call(dim, width, dilation, dtype, continued=continued) | {"activation": activation}
    grad = torch.randn_like(call["x"])
    outcome = with_gradients(varlen_conv1d, call, grad, place, backend=backend)
    assert_close_to_float64(outcome, with_gradients(one_by_one, call, grad, in_float64))


@pytest.mark.parametrize(
    ("totals", "dtype", "dilation", "continued"),
    [
        ([0, 141, 142, 222], torch.bfloat16, 1, False),  # every channel is aligned
        ([0, 3, 149], torch.bfloat16, 1, True),  # each in its own way
        ([1, 80], torch.float32, 1, False),
        ([0, 5, 290], torch.float32, 3, False),
    ],
    ids=str,
)
def test_contiguous_tokens(totals, dtype, dilation, continued, place):
    call = random_call(3, 4, dilation, dtype, totals, continued) | {"activation": "silu"}
    grad, x = torch.randn_like(call["x"]), place(call["x"], "transposed")
    outcome = with_gradients(varlen_conv1d, call, grad, lambda each: place(each, "transposed"), backend="triton")
    assert_close_to_float64(outcome, with_gradients(one_by_one, call, grad, in_float64))
    assert outcome[0].stride() == outcome[1].stride() == x.stride()


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_nothing_crosses_a_boundary(layout, backend, place):
    call, inside = random_call(totals=[2, 5, 10, 13], dim=2) | {"activation": "silu"}, slice(5, 10)
    grad, options = torch.randn_like(call["x"]), {"move": lambda each: place(each, layout), "backend": backend}
    clean = with_gradients(varlen_conv1d, call, grad, **options)
    for tensor in (call["x"], grad):
        tensor[:2] = tensor[13:] = torch.nan
    for actual, expected in zip(with_gradients(varlen_conv1d, call, grad, **options), clean, strict=True):
        assert torch.equal(actual, expected)
    for tensor in (call["x"], grad):
        tensor[: inside.start] = tensor[inside.stop :] = torch.nan
    del call["initial_states"]
    result, x_grad, *_ = with_gradients(varlen_conv1d, call, grad, **options)
    assert result[inside].isfinite().all()
    assert x_grad[inside].isfinite().all()


@pytest.mark.parametrize("continued", [False, True])
def test_serving_gives_the_same_bits(continued, backend, place):
    call = random_call(dtype=torch.bfloat16, dilation=2)
    call = {name: place(value) if torch.is_tensor(value) else value for name, value in call.items()}
    pool, options = call.pop("initial_states"), {"activation": "silu", "backend": backend}
    trained = varlen_conv1d(**call, initial_states=pool if continued else None, **options)
    assert_same_bits(
        causal_conv1d(pool, place(torch.arange(5)), **call, has_initial_state=continued, **options), trained
    )


def test_a_bias_of_negative_zero_gives_the_bits_of_reading_zeros(backend, place):
    x, weight, bias = torch.zeros(1, 1), torch.tensor([[1.0, 1.0, -1.0]]), torch.tensor([-0.0])
    result = varlen_conv1d(place(x), place(torch.tensor([0, 1])), place(weight), place(bias), backend=backend)
    assert_same_bits(result, torch.zeros(1, 1))


def two_chunks(x, cu_seqlens, weight, bias, initial_states, dilation, package=None, **options):
    """Every sequence twice, so that the second chunk's gradient flows back through `last_states`."""
    convolve, states_of = (package.varlen_conv1d, package.last_states) if package else (varlen_conv1d, last_states)
    states = states_of(x, cu_seqlens, initial_states.shape[2], initial_states=initial_states, **options)
    return convolve(x, cu_seqlens, weight, bias, initial_states=states, activation="silu", **options)


def two_chunks_one_by_one(x, cu_seqlens, initial_states, **others):
    spans = enumerate(itertools.pairwise(cu_seqlens.tolist()))
    states = [torch.cat([initial_states[s], x[start:end].T], 1)[:, end - start :] for s, (start, end) in spans]
    return one_by_one(x, cu_seqlens, **others, initial_states=torch.stack(states), activation="silu")


@pytest.mark.core
@pytest.mark.parametrize("way", ["triton", "torch", "reference", "compiled", "checkpoint", "reentrant checkpoint"])
def test_gradients_flow_through_last_states(way, place, request):
    function, options = two_chunks, {"backend": "torch" if way == "torch" else "triton"}
    if way == "reference":
        options = {"package": reference}
    elif way == "compiled":
        function = request.getfixturevalue("trace")(two_chunks)
    for totals in ([1, 2, 2, 9], [0, 1, 5])[: 2 if way == "compiled" else 1]:
        call = random_call(totals=totals)
        grad = torch.randn_like(call["x"])
        if "checkpoint" in way:
            leaves = [place(call[name]).requires_grad_() for name in LEAVES]
            arguments = leaves[0], place(call["cu_seqlens"]), *leaves[1:], 1
            result = checkpoint(two_chunks, *arguments, use_reentrant=way.startswith("reentrant"))
            result.backward(place(grad))
            outcome = [each.detach().cpu() for each in (result, *(leaf.grad for leaf in leaves))]
        else:
            outcome = with_gradients(function, call, grad, place, **options)
        assert_close_to_float64(outcome, with_gradients(two_chunks_one_by_one, call, grad, in_float64))


@pytest.mark.parametrize("name", [*LEAVES, "cu_seqlens"])
def test_an_input_from_inference_mode(name, backend, place):
    call = {key: place(value) if torch.is_tensor(value) else value for key, value in random_call(totals=[0, 5]).items()}
    leaf = call["weight" if name == "x" else "x"].requires_grad_()
    with torch.inference_mode():
        cached = call | {name: call[name].clone()}
    outs = [varlen_conv1d(**each, activation="silu", backend=backend) for each in (cached, call)]
    assert_same_bits(*(torch.autograd.grad(out.sum(), leaf)[0] for out in outs))


def test_the_gradient_of_last_states(backend, place):
    x, before = place(torch.zeros(5, 1)).requires_grad_(), place(torch.zeros(2, 1, 2)).requires_grad_()
    with torch.inference_mode():
        totals = place(torch.tensor([0, 3, 4]))
    states = last_states(x, totals, 2, initial_states=before, backend=backend).add_(1)
    states.backward(place(torch.tensor([[[1.0, 2]], [[3, 4]]])))
    assert (x.grad[:, 0].tolist(), before.grad[:, 0].tolist()) == ([0, 1, 2, 4, 0], [[0, 0], [0, 3]])
    assert last_states(x, totals, 2, out=torch.empty_like(states), backend=backend).grad_fn is None


def test_last_states_is_exported_although_its_input_requires_grad(device):
    class Model(torch.nn.Linear):
        def forward(self, x, totals):
            return last_states(super().forward(x), totals, 2)

    model, inputs = Model(2, 2, device=device), (torch.randn(3, 2, device=device), torch.tensor([0, 3], device=device))
    torch.testing.assert_close(torch.export.export(model, inputs).module()(*inputs), model(*inputs))


def test_only_the_reference_has_second_derivatives(backend, place):
    x, totals, weight = place(torch.zeros(1, 1)).requires_grad_(), place(torch.tensor([0, 1])), place(torch.ones(1, 2))
    for result in (varlen_conv1d(x, totals, weight, backend=backend), last_states(x, totals, 1, backend=backend)):
        with pytest.raises(RuntimeError, match=r"create_graph=True: use conv1d_varlen_states\.reference"):
            torch.autograd.grad(result, x, create_graph=True)
    (slope,) = torch.autograd.grad(reference.varlen_conv1d(x, totals, weight, activation="silu"), x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (0.5, 0.5)


def test_silu_far_from_zero_has_finite_gradients(backend, place):
    x, totals = place(torch.tensor([[-1e4], [1e4]])).requires_grad_(), place(torch.tensor([0, 2]))
    for convolve, options in [(varlen_conv1d, {"backend": backend}), (reference.varlen_conv1d, {})]:
        result = convolve(x, totals, place(torch.ones(1, 1)), activation="silu", **options)
        assert result[:, 0].tolist() == [0, 1e4]
        assert torch.autograd.grad(result.sum(), x)[0][:, 0].tolist() == [0, 1]


def test_a_program_of_the_backward_pass_takes_several_blocks(place, monkeypatch):
    monkeypatch.setattr("conv1d_varlen_states._kernels.tiles.BACKWARD_PROGRAMS", 2)
    call = random_call(dim=11) | {"activation": None}
    grad = torch.randn_like(call["x"])
    outcome = with_gradients(varlen_conv1d, call, grad, place, backend="triton")
    assert_close_to_float64(outcome, with_gradients(one_by_one, call, grad, in_float64))


@pytest.mark.gpu
@pytest.mark.parametrize("along_tokens", [False, True])
def test_a_training_batch_gives_the_same_gradients_in_every_run(along_tokens, device):
    totals = [0, *torch.randint(700, (40,)).cumsum(0).tolist()]
    call = random_call(2056, dtype=torch.bfloat16, totals=totals) | {"activation": "silu"}
    grad = torch.randn_like(call["x"])
    if along_tokens:
        call["x"], grad = (each.T.contiguous().T for each in (call["x"], grad))
    first, *others = (with_gradients(varlen_conv1d, call, grad, lambda each: each.to(device)) for _ in range(4))
    assert_close_to_float64(first, with_gradients(one_by_one, call, grad, lambda each: in_float64(each.to(device))))
    for outcome in others:
        assert all(map(torch.equal, outcome, first))


def test_refusals(backend, place):
    valid = {"x": place(torch.ones(3, 2)), "cu_seqlens": place(torch.tensor([0, 3])), "weight": place(torch.ones(2, 3))}
    for change, message in [
        ({"weight": place(torch.ones(2, 17))}, "weight must have a width of 1 to 16, got 17"),
        ({"initial_states": place(torch.ones(1, 2, 2)), "dilation": 2}, r"initial_states must have shape \[1, 2, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            varlen_conv1d(**valid | change, backend=backend)
