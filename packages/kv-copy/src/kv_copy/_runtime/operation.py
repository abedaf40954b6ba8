# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The path of a call: check, choose a back end, plan the launch, and remember all that for the next call."""

from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from numbers import Integral, Real
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from .backend import check_backend, uses_triton
from .checks import Result, check_out

MAX_PLANS = 4096

Returns = TypeVar("Returns")

_NAMESPACE = __name__.partition(".")[0]
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_library = torch.library.Library(_NAMESPACE, "DEF")


class Plan(NamedTuple):
    """All that follows from a call's signature. It refers to no tensor."""

    launch: Callable[..., None]
    results: Sequence[Result]
    device: torch.device
    written: tuple[int, ...]  # which of the tensors, `out` included, the launch writes to


plans: dict[Hashable, Plan] = {}


def _signature(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> list[Any] | None:
    """Everything that checks, tiles and Triton's specialisation depend on, or None unless the tensors are plain."""
    # The types keep 1, 1.0 and True apart.
    signature = [*options, *map(type, options)]
    for tensor in tensors:
        if tensor is None:
            signature.append(None)
        elif type(tensor) in _PLAIN_TENSORS:
            alignment = tensor.data_ptr() & 15
            signature += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, tensor.is_neg())
        else:
            return None
    return signature


def _builtin(option: Any) -> Any:
    """NumPy's scalars as Python's, which is what Triton accepts."""
    if isinstance(option, bool) or not isinstance(option, Real):
        return option
    return int(option) if isinstance(option, Integral) else float(option)


class Operation(Generic[Returns]):
    """A public function's two back ends, registered with torch so that it can be traced.

    `tensors` and `options` are its parameters in torch's schema syntax, where `Tensor(a!)` is written to.
    The three functions take them by name:

    - `check` raises on bad arguments and returns a `Result` for each of the `results`.
    - `plan` also takes `out`, and returns a function of the tensors (`out` last) that launches the kernels.
      It is given as "module.function" within the package's `_kernels`, and imported on first use.
    - `reference` is the PyTorch back end. It also takes `out` if the caller gave one.

    Eager calls skip torch's dispatcher, which would cost as much as the launch.
    """

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        *,
        results: int = 0,
        check: Callable[..., Sequence[Result] | None],
        plan: str,
        reference: Callable[..., Any],
    ) -> None:
        self._check, self._plan, self._reference = check, plan, reference
        self._num_results = results
        self._num_tensors = tensors.count(",") + 1
        parameters = [parameter.strip() for parameter in f"{tensors},{options}".split(",") if parameter]
        self._names = [parameter.split()[-1] for parameter in parameters]
        self._written = tuple(i for i, parameter in enumerate(parameters) if "!" in parameter)

        parameters.append("str backend")
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self._op = self._register(name, parameters, returns, self._fake)
        if results:
            outs = [f"Tensor(out{i}!)? out{i}" for i in range(results)]
            self._out_op = self._register(f"{name}_out", parameters + outs, "()", lambda *arguments: None)

    def __call__(self, tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any = None) -> Returns:
        result: Returns = (self._dispatch if is_compiling() else self._run)(tensors, options, backend, out)
        return result

    def _run(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any, dispatched: bool = False
    ) -> Any:
        outs = () if out is None else tuple(out) if isinstance(out, (tuple, list)) else (out,)
        try:
            signature = _signature(tensors + outs, options)
            key = None if signature is None else (self, backend, type(out), *signature)
            plan = plans.get(key)
        except (TypeError, RuntimeError):  # an unhashable option or a sparse tensor, for the checks to name
            key = plan = None

        if plan is None:
            options = tuple(map(_builtin, options))
            arguments = dict(zip(self._names, tensors + options, strict=True))
            check_backend(backend)
            results = self._check(**arguments) or ()
            device = tensors[0].device
            check_out(out, results, device)
            if not dispatched and (key is None or device.type == "meta"):  # tensors that may have no memory
                return self._dispatch(tensors, options, backend, out)
            if not uses_triton(backend, device):
                return self._reference(**arguments) if out is None else self._reference(**arguments, out=out)
            plan = self._make_plan(arguments, results, device, outs)
            # The signature leaves out lazy conjugation, so complex tensors are checked every time.
            if key is not None and not any(tensor is not None and tensor.is_complex() for tensor in tensors):
                if len(plans) >= MAX_PLANS:
                    plans.clear()  # atomic, unlike evicting one entry, so threads need no lock
                plans[key] = plan

        launch, results, device, written = plan
        if out is None and results:
            outs = tuple([result.allocate(device) for result in results])
            out = outs[0] if len(outs) == 1 else outs
        tensors += outs
        launch(*tensors)
        if written:  # so that autograd notices when a tensor it saved has changed
            increment_version([tensors[i] for i in written])
        return out

    def _make_plan(
        self, arguments: dict[str, Any], results: Sequence[Result], device: torch.device, outs: tuple[Any, ...]
    ) -> Plan:
        written = self._written + tuple(self._num_tensors + i for i, out in enumerate(outs) if out is not None)
        if results:
            outs = outs or tuple(result.allocate(torch.device("meta")) for result in results)  # for their strides
            arguments = {**arguments, "out": outs[0] if len(outs) == 1 else outs}
        module, function = self._plan.split(".")
        launch = getattr(import_module(f"{_NAMESPACE}._kernels.{module}"), function)(**arguments)
        return Plan(launch, results, device, written)

    def _dispatch(self, tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any) -> Any:
        with torch.no_grad():
            if out is None:
                return self._op(*tensors, *options, backend)
            self._out_op(*tensors, *options, backend, *(out if self._num_results > 1 else (out,)))
        return out

    def _register(self, name: str, parameters: list[str], returns: str, fake: Callable[..., Any]) -> Any:
        _library.define(f"{name}({', '.join(parameters)}) -> {returns}")
        _library.impl(name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_library)
        return getattr(getattr(torch.ops, _NAMESPACE), name).default

    def _implementation(self, *arguments: Any) -> Any:
        count = len(self._names)
        tensors, options = arguments[: self._num_tensors], arguments[self._num_tensors : count]
        backend, *outs = arguments[count:]
        if not outs:
            return self._run(tensors, options, backend, None, True)
        self._run(tensors, options, backend, outs[0] if len(outs) == 1 else tuple(outs), True)
        return None

    def _fake(self, *arguments: Any) -> Any:
        if not self._num_results:
            return None
        results = self._check(**dict(zip(self._names, arguments, strict=False))) or ()
        outs = tuple(result.allocate(arguments[0].device) for result in results)
        return outs[0] if len(outs) == 1 else outs
