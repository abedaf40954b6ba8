"""The path of a call: the generated code of a recent layout if one takes it, else checks, a back end and a plan."""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, overload

import torch
from torch.compiler import is_dynamo_compiling  # unlike `is_compiling`, it ignores what other threads do

from . import private
from .backend import check_backend, has_kernels, uses_triton
from .checks import check_addresses, check_call
from .gradients import followed_inputs, refuse_backward
from .layout import values_of
from .operators import NAMESPACE, Operators
from .parameters import Call, Declaration, as_tuple, builtin, tensors_in
from .plan import Result
from .references import public_reference, run_reference

if TYPE_CHECKING:
    from .planner import PlanFunction, Planner

Returns = TypeVar("Returns")
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_LAYOUTS = 256  # for each operation
MAX_RECENT_LAYOUTS = 8  # a step of an engine calls an operation with few

operations: list["Operation[Any]"] = []
# While `precompile` runs a function on fake tensors, the calls that it makes.
recorded_calls: ContextVar[list[tuple["Operation[Any]", Call]] | None] = ContextVar("recorded_calls", default=None)


class Operation(Generic[Returns]):
    """A public function's checks and its two back ends. Call it with its inputs, then any `out`, then `backend`.

    Eager calls skip torch's dispatcher, which would cost as much as the launch.
    """

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self._operators = Operators(declaration, self._run_without_gradient)
        # Both start with the last one used. They are replaced whole, so threads need no lock.
        self.planners: tuple[Planner, ...] = ()
        self._recent: tuple[tuple[Callable[[Call], Any], Planner], ...] = ()
        operations.append(self)

    def plan(self, function: Function) -> Function:
        """Register the Triton back end: a function that takes inputs and results by name, and returns launches."""
        self._plan_function: PlanFunction = function
        return function

    def reference(self, function: Function) -> Function:
        """Register the PyTorch back end. It is returned with the checks and rules that all references share."""
        self._reference: Callable[..., Any] = function
        return public_reference(self.declaration, function, differentiable=False)  # type: ignore[return-value]

    def differentiable_reference(self, function: Function) -> Function:
        """`reference`, for one that autograd can follow when it is called directly."""
        self._reference = function
        return public_reference(self.declaration, function, differentiable=True)  # type: ignore[return-value]

    def __call__(self, *call: Any) -> Returns:
        returned: Returns
        if is_dynamo_compiling():
            return self._refusing_backward(self._operators, call)
        for run, planner in (recent := self._recent):
            if (returned := run(call)) is not NotImplemented:
                if run is not recent[0][0]:  # every layer of a model will now bring this layout
                    first = recent.index((run, planner))
                    self._recent = recent[first:] + recent[:first]
                return returned
        return self._refusing_backward(self._run_or_dispatch, call)

    def runs_kernels(self, first: Any, backend: Any) -> bool:
        """Whether a call with this first argument would. Neither has been checked."""
        if not (isinstance(first, torch.Tensor) and backend in ("auto", "triton")):
            return False
        return has_kernels(first.device) if is_dynamo_compiling() else uses_triton(backend, first.device)

    def planner_for(self, call: Call) -> "Planner":
        """The planner of a call that has passed its checks."""
        from .planner import Planner

        _import_kernels()
        planner = self._known_planner(call) or Planner(self.declaration, self._plan_function, call)
        self.planners = (planner, *(each for each in self.planners if each is not planner))[:MAX_LAYOUTS]
        return planner

    def forget(self) -> None:
        self.planners = self._recent = ()

    def _known_planner(self, call: Call) -> "Planner | None":
        return next((planner for planner in self.planners if planner.fits(call)), None)

    def _refusing_backward(self, run: Callable[[Call], Any], call: Call) -> Returns:
        inputs, out, _ = self.declaration.split(call)
        followed = followed_inputs(self.declaration, inputs, out)
        returned: Returns = refuse_backward(self.declaration, run(call), out, followed)
        return returned

    def _run_or_dispatch(self, call: Call) -> Any:
        if _are_plain(call) and not private.count_dispatch_modes() and not private.transforms_are_active():
            with torch.no_grad():  # the caller sees to gradients, so a recent layout may take the call after all
                return self._run_without_gradient(call)
        # Whatever is watching, such as `make_fx` or `vmap`, must see an operator.
        self._check(call)
        if (calls := recorded_calls.get()) is not None:
            calls.append((self, call))
        return self._operators(tuple(map(builtin, call)))

    def _run_without_gradient(self, call: Call) -> Any:
        for run, _ in self._recent:
            if (returned := run(call)) is not NotImplemented:
                return returned
        return self._run(call)

    def _check(self, call: Call) -> None:
        inputs, out, backend = self.declaration.split(call)
        check_backend(backend)
        check_call(self.declaration, inputs, out)

    def _run(self, call: Call) -> Any:
        if (planner := self._known_planner(call)) and (returned := self._launch(planner, call)) is not NotImplemented:
            return returned
        self._check(call)
        inputs, out, backend = self.declaration.split(call)
        arguments = {each.name: builtin(given) for each, given in zip(self.declaration.inputs, inputs, strict=True)}
        check_addresses(arguments, as_tuple(out), self.declaration.in_place)
        if not uses_triton(backend, inputs[0].device):
            with torch.no_grad():
                return run_reference(self.declaration, self._reference, arguments, out)
        planner = self.planner_for(call)
        planner.add_plan(values_of(planner.layouts, call))
        if (returned := self._launch(planner, call)) is NotImplemented:
            raise RuntimeError(f"a global setting changed while {self.declaration.name} was planned: call it again")
        return returned

    def _launch(self, planner: "Planner", call: Call) -> Any:
        """Run the plans of the call's layout, and have the next call try them first."""
        run_once, run_guarded = planner.runners(call)
        if run_guarded and _are_plain(call):  # a subclass must see the operator each time
            others = [each for each in self._recent if each[1] is not planner]
            self._recent = ((run_guarded, planner), *others[: MAX_RECENT_LAYOUTS - 1])
        return run_once(call)


class _Declare(Protocol):
    """For type checkers: a call gives a tensor for each `Result`."""

    @overload
    def __call__(self, check: Callable[..., Result]) -> Operation[torch.Tensor]: ...
    @overload
    def __call__(self, check: Callable[..., tuple[Result, Result]]) -> Operation[tuple[torch.Tensor, torch.Tensor]]: ...
    @overload
    def __call__(self, check: Callable[..., Any]) -> Operation[Any]: ...


def operation(*, outs: int | None = None, in_place: str | None = None, for_gradient: str = "") -> _Declare:
    """Declare an operation by a function `NAME_op`, which refuses bad arguments and returns a `Result` for each result.

    Its annotations give the operator's schema, the free sizes and the tensors that are written. Its first parameter
    is a tensor, whose device the call runs on.

    Args:
        outs: how many of the first results `out=` holds; by default all.
        in_place: an input that may also be `out`.
        for_gradient: what `backward` tells the user to do. Every operation with a float result needs it.
    """
    return cast(_Declare, lambda check: Operation(Declaration(check, outs, in_place, for_gradient)))


def _are_plain(call: Call) -> bool:
    return all(
        type(each) in (torch.Tensor, torch.nn.Parameter) and not (each.is_meta or private.is_batched_gradient(each))
        for each in tensors_in(call)
    )


@cache
def _import_kernels() -> None:
    """They register their planning functions. That waits for the first launch, since only it needs Triton."""
    kernels = import_module(f"{NAMESPACE}._kernels")
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        if ".hopper" not in module.name:  # those need Gluon, and are imported by the plans that choose them
            import_module(module.name)
