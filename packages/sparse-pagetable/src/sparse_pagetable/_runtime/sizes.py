# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Integers that a plan leaves open until each call.

Checks and planning functions are ordinary Python, run once with a `Size` in place of each free size. Arithmetic on a
`Size` builds an expression. An `if` on one takes the branch of the call at hand, and records a condition that later
calls must meet to use the plan. So `min` and `max` double the plans, and `minimum` and `maximum` do not.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)

# How each operation is written, and its value for plain numbers.
OPERATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "+": ("{} + {}", operator.add),
    "-": ("{} - {}", operator.sub),
    "*": ("{} * {}", operator.mul),
    "//": ("{} // {}", operator.floordiv),
    "%": ("{} % {}", operator.mod),
    "<": ("{} < {}", operator.lt),
    "<=": ("{} <= {}", operator.le),
    ">": ("{} > {}", operator.gt),
    ">=": ("{} >= {}", operator.ge),
    "==": ("{} == {}", operator.eq),
    "!=": ("{} != {}", operator.ne),
    "and": ("{} and {}", operator.and_),
    "or": ("{} or {}", operator.or_),
    "not": ("not {}", operator.not_),
    "where": ("{1} if {0} else {2}", lambda condition, first, second: first if condition else second),
    "min": ("min({}, {})", min),
    "max": ("max({}, {})", max),
    "power_of_two": ("2 ** ({} - 1).bit_length()", lambda count: 2 ** (count - 1).bit_length()),
}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1, "and": True, "or": False}  # right operands that change nothing
_ABSORBING = {"*": 0, "and": False, "or": True}  # operands that are the result
_COMMUTATIVE = ("+", "*", "and", "or")

_conditions: ContextVar[dict[str, "Size"]] = ContextVar("conditions")


def _method(operation: str, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        return _apply(operation, other, self) if reflected else _apply(operation, self, other)

    return method


class Size:
    """An expression over a call's free sizes and addresses, and its value in the call that is being planned."""

    __slots__ = ("operands", "operation", "signed", "text", "value")

    def __init__(
        self, text: str, value: Any, operation: str | None = None, operands: tuple[Any, ...] = (), signed: bool = False
    ) -> None:
        self.text, self.value, self.operation, self.operands = text, value, operation, operands
        self.signed = signed  # whether it can be negative

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        condition = self if isinstance(self.value, bool) else _apply("!=", self, 0)
        if not self.value:
            opposite = _OPPOSITES.get(condition.operation or "")
            condition = _apply(opposite, *condition.operands) if opposite else _apply("not", condition)
        _conditions.get().setdefault(condition.text, condition)
        return bool(self.value)

    __add__, __radd__ = _method("+"), _method("+", reflected=True)
    __sub__, __rsub__ = _method("-"), _method("-", reflected=True)
    __mul__, __rmul__ = _method("*"), _method("*", reflected=True)
    __floordiv__, __rfloordiv__ = _method("//"), _method("//", reflected=True)
    __mod__, __rmod__ = _method("%"), _method("%", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _method("<"), _method("<="), _method(">"), _method(">=")
    __eq__: Any = _method("==")
    __ne__: Any = _method("!=")
    # These join comparisons into one condition, where `and` and `or` would branch on each.
    __and__ = __rand__ = _method("and")
    __or__ = __ror__ = _method("or")


def _apply(operation: str, *operands: Any) -> Any:
    template, function = OPERATIONS[operation]
    value = function(*map(current_value, operands))
    if operation in ("and", "or") and not isinstance(value, bool):
        raise TypeError(f"& and | join comparisons of free sizes, got {operands}")
    if not any(isinstance(each, Size) for each in operands):
        return value
    if operation in _COMMUTATIVE and not isinstance(operands[0], Size):
        operands = operands[::-1]
    if not isinstance(operands[-1], Size):
        if operands[-1] == _NEUTRAL.get(operation):
            return operands[0]
        if operands[-1] == _ABSORBING.get(operation) or (operation, operands[-1]) == ("%", 1):
            return value
    texts = [f"({each})" if getattr(each, "operation", None) else repr(each) for each in operands]
    if operation in _OPPOSITES and texts[0] == texts[1]:
        return value
    signed = operation == "-" or any(each.signed if isinstance(each, Size) else each < 0 for each in operands)
    return Size(template.format(*texts), value, operation, operands, signed)


@contextmanager
def recording_conditions() -> Iterator[dict[str, Size]]:
    """The conditions that hold for the branches taken within, by their text. Nested recordings are one."""
    token = _conditions.set(_conditions.get({}))
    try:
        yield _conditions.get()
    finally:
        _conditions.reset(token)


def current_value(number: Any) -> Any:
    """A number's value in the call at hand, with no condition recorded. It is for messages and type checks."""
    return number.value if isinstance(number, Size) else number


def fixed(number: Any) -> Any:
    """A number's value, on condition that it is the same in later calls."""
    if isinstance(number, Size):
        bool(number if isinstance(number.value, bool) else number == number.value)
    return current_value(number)


def on_each_call(function: Callable[[], bool]) -> Any:
    """A global setting, which the plan reads anew for each call."""
    return Size(f"{function.__name__}()", function(), operands=(function,))


def minimum(first: Number, second: Number) -> Number:
    result: Number = _apply("min", first, second)
    return result


def maximum(first: Number, second: Number) -> Number:
    result: Number = _apply("max", first, second)
    return result


def where(condition: bool, first: Number, second: Number) -> Number:
    if not isinstance(condition, Size) or repr(first) == repr(second):
        return first if current_value(condition) else second
    result: Number = _apply("where", condition, first, second)
    return result


def ceil_div(count: int, size: int) -> int:
    return (count + (size - 1)) // size


def next_power_of_2(count: int) -> int:
    """The least power of two that is at least `count`."""
    result: int = _apply("power_of_two", maximum(count, 1))
    return result
