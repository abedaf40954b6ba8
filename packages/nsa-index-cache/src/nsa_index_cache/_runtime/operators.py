# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""An operation's parameters, and its operators in `torch.ops`, which are what torch.compile traces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .checks import Result

NAMESPACE = __name__.partition(".")[0]
_library = torch.library.Library(NAMESPACE, "DEF")


class Parameters:
    """Operands and options in torch's schema syntax, where `Tensor(a!)` is written to.

    Operands are what a kernel is given anew with each call. Besides tensors, one may be `Tensor|float` or
    `Tensor|bool`, and the last may be a list, `Tensor[]`, whose items then count as operands.
    """

    def __init__(self, operands: str, options: str) -> None:
        self.operands, self.options = ([tuple(p.split()) for p in part.split(",") if p] for part in (operands, options))
        self.ends_in_list = self.operands[-1][0].endswith("[]")

    def grouped(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """One value for each operand parameter."""
        last = len(self.operands) - 1
        return (*operands[:last], list(operands[last:])) if self.ends_in_list else operands

    def by_name(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> dict[str, Any]:
        names = [name for _, name in self.operands + self.options]
        return dict(zip(names, self.grouped(operands) + options, strict=True))

    def declared(self, count: int) -> list[tuple[str, ...]]:
        """The type and name of each of a call's `count` operands."""
        return (self.operands + self.operands[-1:] * count)[:count]

    def written(self, count: int) -> list[int]:
        return [i for i, (kind, _) in enumerate(self.declared(count)) if "!" in kind]


def _guard_view(destination: torch.Tensor) -> None:
    """Keep inductor from misplacing a write to a view that is taken inside the compiled function.

    It does that to any custom operator, in two ways, from torch 2.8 to 2.16.
    """
    # It takes an offset that is computed from dynamic sizes to be 0. So those sizes become constants of the graph.
    offset: Any = destination.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        for size in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(size)
    # It counts an input's own offset twice. Only a functional tensor's base is that input, and not its whole buffer.
    if type(destination).__name__ == "FunctionalTensor":
        base = getattr(destination, "_inference_mode_base", None) if destination._base is None else destination._base
        if base is not None and base.storage_offset() != 0:
            raise ValueError(
                "torch.compile cannot write to a view of an input that itself starts inside a larger buffer: "
                "take the view outside the compiled function, or pass the whole buffer in"
            )


# A composite operator runs at each stage of tracing, and leaves nothing in the compiled graph.
_library.define("_guard_view(Tensor destination) -> ()")
_library.impl("_guard_view", _guard_view, "CompositeImplicitAutograd")
_guard_traced_view = getattr(torch.ops, NAMESPACE)._guard_view.default


def _is_dynamic_float(operand: Any) -> bool:
    if not (isinstance(operand, float) and torch.compiler.is_dynamo_compiling()):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import, unless dynamo already has

    return not has_static_value(operand)


class Operators:
    """`NAME`, and `NAME_out` if there are results. Both call `run(operands, options, backend, out)`.

    `NAME_out` writes the first `outs` results, and returns the other if there is one.
    """

    def __init__(
        self,
        name: str,
        parameters: Parameters,
        results: int,
        outs: int,
        run: Callable[..., Any],
        check: Callable[..., Sequence[Result] | None],
    ) -> None:
        self._parameters, self._run, self._check = parameters, run, check
        self._num_results, self._num_outs = results, outs
        # A schema has no unions, so each becomes an optional tensor, and an optional number after the options.
        self._unions = [i for i, (kind, _) in enumerate(parameters.operands) if "|" in kind]
        schema = [f"{'Tensor?' if '|' in kind else kind} {each}" for kind, each in parameters.operands]
        schema += [f"{kind} {each}" for kind, each in parameters.options]
        schema += [f"{kind.partition('|')[2]}? {each}_number" for kind, each in parameters.operands if "|" in kind]
        schema.append("str backend")
        self._op = self._register(name, schema, results)
        if results:
            schema += [f"Tensor(out{i}!)? out{i}" for i in range(outs)]
            self._out_op = self._register(f"{name}_out", schema, results - outs)

    def __call__(self, operands: tuple[Any, ...], options: tuple[Any, ...], backend: str, out: Any) -> Any:
        outs = () if out is None else tuple(out) if self._num_outs > 1 else (out,)
        for destination in [operands[i] for i in self._parameters.written(len(operands))] + list(outs):
            if isinstance(destination, torch.Tensor):
                _guard_traced_view(destination)
        tensors, numbers = list(self._parameters.grouped(operands)), []
        for i in self._unions:
            if _is_dynamic_float(tensors[i]):  # an operator's float is a constant, compiled anew for each value
                tensors[i] = operands[0].new_ones((), dtype=torch.float32) * tensors[i]
            is_tensor = isinstance(tensors[i], torch.Tensor)
            numbers.append(None if is_tensor else tensors[i])
            tensors[i] = tensors[i] if is_tensor else None
        with torch.no_grad():
            if out is None:
                return self._op(*tensors, *options, *numbers, backend)
            second = self._out_op(*tensors, *options, *numbers, backend, *outs)
        return out if self._num_outs == self._num_results else (out, second)

    def _register(self, name: str, schema: list[str], results: int) -> Any:
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        _library.define(f"{name}({', '.join(schema)}) -> {returns}")
        _library.impl(name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", self._fake, lib=_library)
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    def _unpack(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...], str, tuple[Any, ...]]:
        first_option = len(self._parameters.operands)
        first_number = first_option + len(self._parameters.options)
        operands, rest = list(arguments[:first_option]), arguments[first_number + len(self._unions) :]
        for i, number in zip(self._unions, arguments[first_number:], strict=False):
            operands[i] = operands[i] if number is None else number
        if self._parameters.ends_in_list:
            operands += operands.pop()
        return tuple(operands), arguments[first_option:first_number], rest[0], rest[1:]

    def _implementation(self, *arguments: Any) -> Any:
        operands, options, backend, outs = self._unpack(arguments)
        if not outs:
            return self._run(operands, options, backend, None, True)
        results = self._run(operands, options, backend, outs[0] if len(outs) == 1 else outs, True)
        return None if len(outs) == self._num_results else results[1]

    def _fake(self, *arguments: Any) -> Any:
        operands, options, _, outs = self._unpack(arguments)
        if len(outs) == self._num_results:
            return None
        results = self._check(**self._parameters.by_name(operands, options)) or ()
        new = tuple(result.allocate(operands[0].device) for result in results[len(outs) :])
        return new[0] if len(new) == 1 else new
