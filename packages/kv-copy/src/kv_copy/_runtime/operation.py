# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The path of a call: check, choose a back end, plan the launch, and remember all that for the next call."""

from collections.abc import Callable, Sequence
from importlib import import_module
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling  # unlike `is_compiling`, it ignores what other threads do

from . import plans
from .backend import check_backend, uses_triton
from .checks import Result, check_out
from .memory import allocator
from .operators import NAMESPACE, Operators, Parameters
from .plans import Plan, addresses_of, recent

Returns = TypeVar("Returns")

# The public function only wraps the private one, and each call would pay for that.
_increment_versions = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def _builtin(option: Any) -> Any:
    """NumPy's scalars as Python's, which is what Triton accepts."""
    if isinstance(option, bool) or not isinstance(option, Real):
        return option
    return int(option) if isinstance(option, Integral) else float(option)


class Operation(Generic[Returns]):
    """A public function's two back ends, registered with torch so that it can be traced.

    `operands` and `options` are its `Parameters`. The three functions take them by name:

    - `check` raises on bad arguments and returns a `Result` for each of the `results`.
    - `plan` also takes `out`, and returns a `Launcher` of the kernels, such as a `Launch`.
      It is given as "module.function" within the package's `_kernels`, and imported on first use.
    - `reference` is the PyTorch back end. It also takes `out` if the caller gave one.

    `in_place` names an operand that may also be `out`. With `out_is_first`, `out` holds the first result alone, and
    the others are always new; `plan` still gets them all as `out`.
    Eager calls skip torch's dispatcher, which would cost as much as the launch.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        options: str,
        *,
        results: int = 0,
        in_place: str | None = None,
        out_is_first: bool = False,
        check: Callable[..., Sequence[Result] | None],
        plan: str,
        reference: Callable[..., Any],
    ) -> None:
        self._check, self._plan, self._reference, self._in_place = check, plan, reference, in_place
        self._parameters, self._num_outs = Parameters(operands, options), 1 if out_is_first else results
        self._operators = Operators(name, self._parameters, results, self._num_outs, self._run, check)

    def __call__(self, inputs: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any = None) -> Returns:
        result: Returns = (self._operators if is_dynamo_compiling() else self._run)(inputs, options, backend, out)
        return result

    def _run(
        self, inputs: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any, dispatched: bool = False
    ) -> Any:
        if out is None:
            operands = inputs
        elif self._num_outs > 1 and isinstance(out, (tuple, list)) and out:
            operands = (*inputs, *out)
        else:
            operands = (*inputs, out)
        settings = (*options, backend)
        watched = not dispatched and _count_dispatch_modes()  # as by `make_fx`, which must see an operator
        for shortcut in () if watched else recent.get(self, ()):
            if addresses := shortcut.addresses_if_same(operands, settings):
                plan = shortcut.plan
                break
        else:
            outs = operands[len(inputs) :]
            try:
                signature = None if watched else plans.signature(operands, len(outs), settings)
                key = None if signature is None else (self, *signature)
                known = plans.recall(key)
            except (TypeError, RuntimeError):  # an unhashable option or a sparse tensor, for the checks to name
                key = known = None
            if known is None:
                options = tuple(map(_builtin, options))
                arguments = self._parameters.by_name(inputs, options)
                check_backend(backend)
                results, device = self._check(**arguments) or (), inputs[0].device
                check_out(out, results[: self._num_outs], device)
                if not dispatched and (key is None or device.type == "meta"):  # the tensors may have no memory
                    return self._operators(inputs, options, backend, out)
                self._check_addresses(inputs, outs)
                if not uses_triton(backend, device):
                    return self._reference(**arguments) if out is None else self._reference(**arguments, out=out)
                known = self._make_plan(arguments, results, inputs, outs)
                # The signature leaves out lazy conjugation, so complex tensors are checked every time.
                if any(torch.is_tensor(each) and each.is_complex() for each in operands):
                    key = None
            if key is not None:
                plans.remember(key, self, known, operands, len(outs), settings)
            plan, addresses = known, addresses_of(operands)

        launch, allocators, written = plan
        if allocators:
            new = tuple([allocate() for allocate in allocators])
            operands, addresses = operands + new, (*addresses, *map(torch.Tensor.data_ptr, new))
            out = (out, *new) if out is not None else new[0] if len(new) == 1 else new
        launch(operands, addresses)
        _increment_versions(written(operands))  # so that autograd notices when a tensor it saved has changed
        return out

    def _check_addresses(self, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> None:
        """Refuse freed storage, and the overlap that a caller is likely to try.

        A repeated call gets here only if an address is 0 or equals another, since only that is cheap to notice.
        """
        names = [name for _, name in self._parameters.declared(len(inputs))] + ["the other out"] * len(outs)
        operands = inputs + outs
        starts = [each.data_ptr() if torch.is_tensor(each) and each.numel() else None for each in operands]
        for name, each, start in zip(names[: len(inputs)] + ["out"] * len(outs), operands, starts, strict=True):
            if start is not None and not each.untyped_storage().nbytes():
                raise ValueError(f"{name} must have memory, got a tensor whose storage is empty")
        for i in range(len(inputs), len(operands)):
            for name, other, start in zip(names[:i], operands, starts, strict=False):
                if start is None or start != starts[i]:
                    continue
                if name != self._in_place or (other.dtype, other.stride()) != (operands[i].dtype, operands[i].stride()):
                    raise ValueError(f"out must not overlap {name}, got two that start at one address")

    def _make_plan(
        self, arguments: dict[str, Any], results: Sequence[Result], inputs: tuple[Any, ...], outs: tuple[Any, ...]
    ) -> Plan:
        written = self._parameters.written(len(inputs))
        written += [len(inputs) + i for i, out in enumerate(outs) if out is not None]
        new = results[len(outs) :]
        if outs := outs + tuple(result.allocate(torch.device("meta")) for result in new):
            arguments = {**arguments, "out": outs[0] if len(outs) == 1 else outs}
        module, function = self._plan.split(".")
        launch = getattr(import_module(f"{NAMESPACE}._kernels.{module}"), function)(**arguments)
        return Plan(launch, [allocator(result, inputs[0].device) for result in new], plans.picker(written))
