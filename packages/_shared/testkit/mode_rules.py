"""What every operation does under autograd, `torch.func` and PyTorch's global settings."""

import dataclasses
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch

from testkit.examples import as_tuple, is_out, map_tensors, replace, tensors_of, to_device

SMALL = 5
REFUSAL = "cannot give this gradient: detach its inputs, or "


@contextmanager
def _default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _float_inputs(arguments):
    named = tensors_of(arguments).items()
    return [name for name, tensor in named if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)]


def _loss(returned):
    return sum(result.float().nan_to_num().sum() for result in as_tuple(returned) if result.is_floating_point())


class GlobalStateRules:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    @pytest.mark.not_for_sanitizer
    def test_defaults_and_autocast_change_no_result(self, example, dtype, backend, device):
        arguments = example.make(SMALL)
        expected, given = example.outcome(to_device(arguments, device), backend=backend), to_device(arguments, device)
        with ExitStack() as stack:
            for context in (_default_dtype(dtype), torch.device("meta"), torch.autocast(device.type, dtype)):
                stack.enter_context(context)
            outcome = example.outcome(given, backend=backend)
        dataclasses.replace(example, tolerance=0).assert_matches(outcome, expected)

    @pytest.mark.core
    @pytest.mark.not_for_sanitizer
    def test_tensors_from_inference_mode_work_outside_it(self, example, backend, device):
        arguments = example.make(SMALL)
        for given in [arguments, example.with_out(arguments)][: 1 + example.takes_out]:
            with torch.inference_mode():
                given = to_device(given, device)
            outcome = example.outcome(given, backend=backend)
            example.assert_matches(outcome, example.expected(arguments))
            new = [each for each in outcome if all(each is not other for other in tensors_of(given).values())]
            assert not any(each.is_inference() for each in new)


class NoGradientRules:
    """For operations that have no gradient."""

    @pytest.mark.parametrize("way", ["triton", "torch", "compiled"])
    @pytest.mark.not_for_sanitizer
    def test_new_results_raise_in_backward_and_writes_record_nothing(self, example, way, device, request):
        call = partial(example.function, backend="torch" if way == "torch" else "triton")
        call = request.getfixturevalue("trace")(call) if way == "compiled" else call
        arguments = example.make(SMALL)
        names = [name for name in _float_inputs(arguments) if way != "compiled" or name not in example.writes]
        for name in names[: 1 if way == "compiled" else None] or [None]:
            given = map_tensors(to_device(arguments, device), lambda each, t, name=name: t.requires_grad_(each == name))
            outcome = example.outcome(given, call)
            example.assert_matches([each.detach() for each in outcome], example.expected(arguments))
            new = len(outcome) - len(example.writes)
            for i, result in enumerate(outcome):
                assert (result.grad_fn is not None) == (name is not None and i < new and result.is_floating_point())
                if result.grad_fn is not None:
                    with pytest.raises(RuntimeError, match=REFUSAL):
                        _loss(result).backward(retain_graph=way != "compiled")
                    if way == "compiled":
                        break

    @pytest.mark.not_for_sanitizer
    def test_out_records_nothing(self, example, backend, device):
        given = to_device(example.with_out(example.make(SMALL)), device)
        inputs = [name for name in _float_inputs(given) if not is_out(name)]
        given = map_tensors(given, lambda name, tensor: tensor.requires_grad_(name in inputs))
        example.function(**given, backend=backend)
        assert all(tensor.grad_fn is None for tensor in tensors_of(given).values())


class TransformRules:
    @pytest.mark.core
    @pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize", "grad of vmap"])
    @pytest.mark.not_for_sanitizer
    def test_torch_func_loses_no_gradient(self, example, transform, device):
        """The forward call works, and the gradient is then refused."""
        arguments = to_device(example.make(SMALL), device)
        names = [name for name in _float_inputs(arguments) if name not in example.writes]
        has_float_result = any(
            each.is_floating_point() for each in example.expected(arguments)[: -len(example.writes) or None]
        )
        if not names or not has_float_result or (example.writes and transform != "grad"):
            pytest.skip("it has no float input and result, or writes to a cache, which only `grad` allows")
        x, forward_ran = tensors_of(arguments)[names[0]], []

        def loss(x):
            given = map_tensors(arguments, lambda name, tensor: tensor.clone())
            returned = example.function(**replace(given, names[0], x * 1), backend="torch")
            forward_ran.append(True)
            return _loss(returned) + x.float().sum()

        with pytest.raises(RuntimeError, match=REFUSAL):  # noqa: PT012
            if transform == "grad":
                torch.func.grad(loss)(x)
            elif transform == "grad of vmap":
                torch.func.grad(lambda xs: torch.vmap(loss)(xs).sum())(x[None])
            elif transform == "vmap":
                torch.vmap(loss)(x[None].requires_grad_()).sum().backward()
            else:
                torch.func.functionalize(loss)(x.requires_grad_()).backward()
        assert forward_ran
