"""Free sizes and plans, through a small operation with three results that is declared here."""

import itertools
import re
from typing import Annotated

import pytest
import torch
import triton
import triton.language as tl

from kv_copy._runtime import sizes
from kv_copy._runtime.checks import check_int, check_tensor
from kv_copy._runtime.device_functions import vector, wait_for_earlier_kernels
from kv_copy._runtime.operation import operation
from kv_copy._runtime.parameters import Batched, Free
from kv_copy._runtime.plan import Launch, Result
from kv_copy._runtime.sizes import Size, ceil_div, maximum, minimum, next_power_of_2, where
from kv_copy._runtime.smaller_calls import _evaluate
from kv_copy._runtime.torch_functions import deliver

pytestmark = [pytest.mark.core, pytest.mark.not_for_sanitizer]


@triton.jit(do_not_specialize=["count", "step"])
def steps_kernel(x, count, step, first_ptr, second_ptr, third_ptr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_earlier_kernels(OVERLAP)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    value = tl.load(x.ptr + index * x.stride, mask=index < count)
    tl.store(first_ptr + index, value + step, mask=index < count)
    tl.store(second_ptr + index, value + 2 * step, mask=index < count)
    tl.store(third_ptr + index, value + 3 * step, mask=index < count)


@operation(outs=2)
def steps_op(x: Batched, step: Annotated[int, Free()]) -> tuple[Result, Result, Result]:
    check_tensor("x", x, ["count"], dtypes=[torch.int32])
    check_int("step", step)
    return tuple(Result(name, tuple(x.shape), x.dtype) for name in ("first", "second", "third"))


@steps_op.plan
def plan_steps(x, step, first, second, third):
    (count,), results = x.shape, {"first_ptr": first, "second_ptr": second, "third_ptr": third}
    tile = 16 if count <= 32 else 64
    return Launch(steps_kernel, ceil_div(count, tile), x=vector(x), count=count, step=step, TILE=tile, **results)


@steps_op.reference
def steps(x, step, out=None):
    first, second = (None, None) if out is None else out
    return deliver(x + step, first), deliver(x + 2 * step, second), x + 3 * step


@pytest.mark.parametrize("compiled", [False, True])
def test_any_number_of_results_of_which_out_holds_some(compiled, backend, device, trace):
    def call(x, step, out):
        return steps_op(x, step, out, backend)

    call = trace(call) if compiled else call
    for count, step, give_out in [(5, 2, False), (7, 3, False), (40, -4, True), (41, 5, True)]:
        x = torch.arange(count, dtype=torch.int32, device=device)
        out = (torch.zeros_like(x), torch.zeros_like(x)) if give_out else None
        results = call(x, step, out)
        assert [each.tolist() for each in results] == [(x + n * step).tolist() for n in (1, 2, 3)]
        assert out is None or (results[0] is out[0] and results[1] is out[1])


def test_the_schema_follows_from_the_annotations():
    schema = "kv_copy::steps(Tensor x, SymInt step, str backend) -> (Tensor, Tensor, Tensor)"
    assert str(torch.ops.kv_copy.steps.default._schema) == schema


def test_plans_print_and_follow_the_branches_and_not_the_sizes(device):
    steps_op.forget()
    for count in range(1, 70):
        steps_op(torch.zeros(count, dtype=torch.int32, device=device), count, None, "triton")
    ((short, long),) = [planner.plans for planner in steps_op.planners]
    for plan, condition, grid in [(short, "<=", "(x_size0 + 15) // 16"), (long, ">", "(x_size0 + 63) // 64")]:
        lines = [line.strip() for line in str(plan).splitlines()]
        assert {f"if x_size0 {condition} 32", "third = empty([x_size0], torch.int32)"} <= set(lines)
        assert {f"steps_kernel[{grid}](", "x=Vector(ptr=x, stride=1),", "second_ptr=second,"} <= set(lines)


def test_a_launch_refuses_an_unknown_or_unbound_parameter():
    given = dict.fromkeys(["x", "count", "step", "first_ptr", "second_ptr", "third_ptr", "TILE"])
    with pytest.raises(TypeError, match="steps_kernel has no parameter fourth_ptr"):
        Launch(steps_kernel, 1, fourth_ptr=None, **given)
    del given["step"]
    with pytest.raises(TypeError, match="steps_kernel needs an argument for step"):
        Launch(steps_kernel, 1, **given)


EXPRESSIONS = [
    lambda a, b: ceil_div(a * 3, b + 1) - (7 - b) % (a + 1),
    lambda a, b: minimum(a, 4) * maximum(0 * a + b, 1 * a // 1) + 100 // (b + 1),
    lambda a, b: where((a > b) & (b != 2) | (a == 0), next_power_of_2(a), b % 1),
    lambda a, b: (a <= a) & (True | (a < b)) & (b >= 3),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_means_the_same_as_text_on_columns_and_in_plain_python(expression):
    symbolic, pairs = expression(Size("a", 5), Size("b", 3)), list(itertools.product(range(10), repeat=2))
    expected = [expression(a, b) for a, b in pairs]
    assert symbolic.value == expression(5, 3)
    assert [eval(symbolic.text, {"a": a, "b": b}) for a, b in pairs] == expected
    assert _evaluate(symbolic, dict(zip("ab", torch.tensor(pairs).T, strict=True))).tolist() == expected


def test_a_branch_records_what_held():
    a, b = Size("a", 5), Size("b", 0)
    with sizes.recording_conditions() as conditions:
        assert [bool(each) for each in (a > 2, a > 9, a, b, (a < 2) | (b > 2))] == [True, False, True, False, False]
        assert sizes.fixed(a + 1) == 6
    assert list(conditions) == ["a > 2", "a <= 9", "a != 0", "b == 0", "not ((a < 2) or (b > 2))", "(a + 1) == 6"]
    with pytest.raises(TypeError, match=re.escape("& and | join comparisons")):
        a | b
