"""Turns a layout's plans into one Python function, which is all that a call runs. Importing this needs Triton.

The function reads the free sizes and the addresses, finds the plan whose conditions they meet, allocates and launches.
If the call is not one for it, it does nothing and returns `NotImplemented`. `Planner.function(...).source` shows it.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from . import launch, private
from .layout import (
    ArgumentLayout,
    Constant,
    FreeNumber,
    ListLayout,
    TensorLayout,
    flattened,
    new_strides,
    tensor_layouts,
)
from .parameters import Call, Declaration, is_differentiable
from .plan import Descriptor, Fill, Launch, Plan, Ref, leaves
from .sizes import OPERATIONS, Size

Runner = Callable[[Call], Any]
# Takes a guard of the tensors' layouts, or None for a call that is known to fit, and whether one requires grad.
Bind = Callable[[Callable[..., bool] | None, bool], Runner]
Scope = dict[str, str]  # the variable that holds each expression that has been evaluated

_MISS = "return NotImplemented"
_LONG_LIST = 8  # of tensors, whose addresses `map` then reads faster


class _Expressions:
    """Writes sizes and arguments as source text. An expression that is used again is kept in a variable."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.globals: dict[str, Any] = {"_torch": torch, "_private": private, "_view": triton.reinterpret}
        self.uses: Counter[str] = Counter()
        for plan in plans:
            shapes = [(each.shape, new_strides(each)) for each in plan.allocations()]
            steps = [
                step if isinstance(step, Fill) else (step.programs, *step.arguments.values()) for step in plan.steps
            ]
            for each in leaves((*plan.conditions, *shapes, *steps)):
                self._count(each.address if isinstance(each, Ref) else each)

    def _count(self, number: Any) -> None:
        if isinstance(number, Size):
            self.uses[number.text] += 1
            for operand in number.operands if self.uses[number.text] == 1 else ():
                self._count(operand)

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool, str):
            return repr(value)
        name = f"_{len(self.globals)}"
        self.globals[name] = value
        return name

    def number(self, number: Any, scope: Scope, keep: bool = False) -> str:
        if not isinstance(number, Size):
            return self.constant(number)
        if number.operation is None:
            return f"{self.constant(number.operands[0])}()" if number.operands else number.text
        if number.text in scope:
            return scope[number.text]
        text = self._operation(number.operation, number.operands, scope)
        if not keep and (self.uses[number.text] < 2 or isinstance(number.value, bool)):
            return f"({text})"
        name = scope[number.text] = f"_n{len(scope)}"
        return f"({name} := {text})"

    def _operation(self, operation: str, operands: tuple[Any, ...], scope: Scope) -> str:
        if operation in ("min", "max"):  # a call of the built-in costs as much as five comparisons
            compared, chosen = ([self.number(each, scope, keep=True) for each in operands] for _ in range(2))
            return f"{chosen[0]} if {compared[0]} {'<' if operation == 'min' else '>'} {compared[1]} else {chosen[1]}"
        may_skip = operation in ("and", "or", "where")  # so only the first operand can leave a variable behind
        texts = [self.number(each, dict(scope) if i and may_skip else scope) for i, each in enumerate(operands)]
        if operation in ("==", "!=") and repr(operands[1]) == "0":
            return f"not {texts[0]}" if operation == "==" else texts[0]
        return OPERATIONS[operation][0].format(*texts)

    def argument(self, argument: Any, scope: Scope, addresses: bool) -> str:
        """With `addresses`, as the C launcher takes it. Given a tensor, that would ask the driver about it."""
        if not any(isinstance(each, (Size, Ref)) for each in leaves(argument)):
            return self.constant(argument.value if addresses and isinstance(argument, tl.constexpr) else argument)
        if isinstance(argument, Descriptor) and addresses:
            sizes = (self.argument(part, scope, addresses) for part in (argument.shape, argument.strides))
            return f"{self.constant(launch.BareDescriptor)}({argument.base.name}, {', '.join(sizes)})"
        if isinstance(argument, tuple):
            members = "".join(f"{self.argument(member, scope, addresses)}, " for member in argument)
            named = hasattr(argument, "_fields") and not addresses
            return f"{self.constant(type(argument)) if named else ''}({members})"
        if not isinstance(argument, Ref):
            return self.number(argument, scope)
        if addresses:
            return f"{argument.name}_ptr"
        return argument.name if argument.view is None else f"_view({argument.name}, {self.constant(argument.view)})"


class _Function(_Expressions):
    def __init__(
        self, declaration: Declaration, layouts: Sequence[ArgumentLayout], plans: Sequence[Plan], device: torch.device
    ) -> None:
        super().__init__(plans)
        self.declaration, self.layouts, self.plans, self.device = declaration, layouts, plans, device
        self.tensors = tensor_layouts(layouts)

    def lines(self, direct: bool) -> list[str]:
        lines = [f"{', '.join(each.name for each in self.declaration.parameters)}, = _arguments"]
        for layout in self.layouts:
            if isinstance(layout, ListLayout):
                name, given_type = layout.name, self.constant(layout.given_type)
                lines.append(f"if type({name}) is not {given_type} or len({name}) != {len(layout.items)}: {_MISS}")
                lines.append(f"[{', '.join(item.name for item in layout.items)}] = {name}")
        tests = [*filter(None, map(self._layout_test, flattened(self.layouts)))]
        tests.append(f"_fits({', '.join(tensor.name for tensor in self.tensors)})")
        tests.append(f"not {self.constant(private.count_dispatch_modes)}()")
        if any(is_differentiable(result.dtype) for plan in self.plans for result in plan.results):
            tests.append("not (_requires_grad and _torch.is_grad_enabled())")
            tests.append("_private.forward_ad._current_level < 0")
        if direct:
            get_device, get_stream = launch.device_and_stream_getters()
            tests.append(
                f"{self.constant(get_device)}() == {get_device()} and not {self.constant(launch.is_profiled)}()"
            )
        lines.append(f"if _fits and not ({' and '.join(tests)}): {_MISS}")
        for layout in self.layouts:
            lines += self._reads(layout)
        if direct:
            lines.append(f"_stream = {self.constant(get_stream)}({get_device()})")
        return [*lines, *self._choose(self.plans, 0, {}, direct), _MISS]

    def _layout_test(self, layout: ArgumentLayout) -> str | None:
        name = layout.name
        if isinstance(layout, FreeNumber):
            return f"type({name}) is {self.constant(layout.given_type)}"
        if not isinstance(layout, Constant):
            return None
        value = self.constant(layout.value)
        if layout.value is None or isinstance(layout.value, (bool, torch.dtype)):
            return f"{name} is {value}"
        return f"type({name}) is {self.constant(type(layout.value))} and {name} == {value}"

    def _reads(self, layout: ArgumentLayout) -> list[str]:
        name = layout.name
        if isinstance(layout, FreeNumber) and layout.given_type is not layout.used_as:
            return [f"{name} = {layout.used_as.__name__}({name})"]
        if isinstance(layout, TensorLayout):
            return [f"{name}_ptr = {name}.data_ptr()", *self._size_reads(layout)]
        if not isinstance(layout, ListLayout):
            return []
        if len(layout.items) < _LONG_LIST:
            return [line for item in layout.items for line in self._reads(item)]
        addresses = f"{', '.join(f'{item.name}_ptr' for item in layout.items)} = map(_torch.Tensor.data_ptr, {name})"
        return [addresses, *(line for tensor in tensor_layouts([layout]) for line in self._size_reads(tensor))]

    def _size_reads(self, tensor: TensorLayout) -> list[str]:
        lines, name = [], tensor.name
        for source, entries in ((f"{name}.shape", tensor.sizes), (f"{name}.stride()", tensor.strides)):
            used = [each if isinstance(each, str) and self.uses[each] else "_" for each in entries]
            if set(used) - {"_"}:
                lines.append(f"{', '.join(used)}, = {source}")
        free, others = [n for n in tensor.sizes if isinstance(n, str)], [n for n in tensor.sizes if isinstance(n, int)]
        if len(free) == 1 and self.uses[free[0]] and all(others):  # which is faster than making a `torch.Size`
            lines[0] = f"{free[0]} = {name}.numel()" + f" // {math.prod(others)}" * bool(others)
        return lines

    def _choose(self, plans: Sequence[Plan], depth: int, scope: Scope, direct: bool) -> list[str]:
        """A decision tree for plans whose first `depth` conditions are known to hold."""
        branches: dict[str, list[Plan]] = {}
        for plan in plans:
            if len(plan.conditions) == depth:
                return self._run(plan, scope, direct)
            branches.setdefault(plan.conditions[depth].text, []).append(plan)
        lines = []
        for branch in branches.values():
            inner, tests = dict(scope), []
            for conditions in zip(*(plan.conditions[depth:] for plan in branch), strict=False):
                if len({condition.text for condition in conditions}) > 1:
                    break
                tests.append(self.number(conditions[0], inner))
            lines.append(f"if {' and '.join(tests)}:")
            lines += [f" {line}" for line in self._choose(branch, depth + len(tests), inner, direct)]
        return lines

    def _run(self, plan: Plan, scope: Scope, direct: bool) -> list[str]:
        lines = []
        for new in plan.allocations():
            shape, strides = (self.argument(tuple(part), scope, True) for part in (new.shape, new_strides(new)))
            if direct and self.device.type == "cuda" and private.empty_strided_cuda:
                call = f"_private.empty_strided_cuda({shape}, {strides}, _{new.dtype})"
            else:
                call = (
                    f"_torch.empty_strided({shape}, {strides}, dtype=_{new.dtype}, device={self.constant(self.device)})"
                )
            lines += [f"{new.name} = {call}", f"{new.name}_ptr = {new.name}.data_ptr()"]
        for step in plan.steps:
            if isinstance(step, Fill):
                lines.append(f"{step.target.name}.fill_({self.number(step.value, scope)})")
                continue
            if direct and (bind := launch.bind_context(step, self.device)):
                lines.append(f"{self.constant(bind)}()")
            lines.append(self._launch(step, scope, direct))
        if written := [tensor.name for tensor in self.tensors if tensor.written]:
            # So that autograd notices when a tensor that it saved has changed.
            lines.append(f"{self.constant(private.increment_versions)}(({', '.join(written)},))")
        returned = [result.name for result in plan.results]
        if len(returned) < self.declaration.results:
            returned = [each.name for each in flattened(self.layouts[-2:-1])] + returned if returned else ["out"]
        return [*lines, f"return {', '.join(returned)}"]

    def _launch(self, step: Launch, scope: Scope, direct: bool) -> str:
        programs, arguments = self.number(step.programs, scope), launch.kernel_arguments(step, self.device)
        if not direct:
            texts = [self.argument(each, scope, False) for each in (arguments, launch.for_compiling(arguments))]
            return f"{self.constant(launch.ordinary_launcher(step, self.device))}({programs}, {', '.join(texts)})"
        launcher, settings, nested = launch.bare_launcher(launch.compile_kernel(step, self.device))
        text = ", ".join(self.argument(each, scope, True) for each in arguments)
        leading = ", ".join([programs, "1, 1, _stream", *map(self.constant, settings)])
        return f"{self.constant(launcher)}({leading}, {f'({text})' if nested else text})"


def generate(
    declaration: Declaration,
    layouts: Sequence[ArgumentLayout],
    plans: Sequence[Plan],
    device: torch.device,
    direct: bool,
) -> Bind:
    function = _Function(declaration, layouts, plans, device)
    body = "".join(f"  {line}\n" for line in function.lines(direct))
    source = f"def bind(_fits, _requires_grad):\n def run(_arguments):\n{body} return run\n"
    exec(compile(source, f"<plans of {declaration.name}>", "exec"), function.globals)
    bind = function.globals["bind"]
    bind.source = source
    return bind  # type: ignore[no-any-return]
