# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""What is remembered from a call, and the two ways in which a repeat of it is recognised."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .memory import Launcher

MAX_PLANS = 4096
MAX_SHORTCUTS = 4  # for each operation; a step of an engine calls one with few signatures

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_address_of = torch.Tensor.data_ptr
# The C++ check of types, sizes and strides behind torch.compile's guards. It is private, so it may be missing.
_TensorGuards = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)

Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def picker(indices: Sequence[int]) -> Picker:
    """A fast function that takes these items of a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def addresses_of(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([operand.data_ptr() if isinstance(operand, torch.Tensor) else operand for operand in operands])


def signature(operands: tuple[Any, ...], outs: int, settings: tuple[Any, ...]) -> list[Any] | None:
    """All that checks, tiles and Triton's specialisation depend on, or None for an unusual operand."""
    found = [*map(type, operands + settings), settings]
    addresses = []
    for operand in operands:
        if type(operand) in _PLAIN_TENSORS:
            addresses.append(address := operand.data_ptr())
            if not address and operand.numel():  # a stand-in, such as `torch.func.functionalize` makes
                return None
            found += (operand.shape, operand.stride(), operand.dtype, operand.device, address & 15, operand.is_neg())
        elif operand is None or type(operand) in (float, bool):  # a number goes to the kernel with each call
            addresses.append(0)
        else:
            return None
    # For each `out`, the first operand that starts where it does.
    return [*found, *map(addresses.index, addresses[len(addresses) - outs :])]


class Plan(NamedTuple):
    """All that follows from a call's signature. It refers to no tensor."""

    launch: Launcher
    allocators: Sequence[Callable[[], torch.Tensor]]  # of the results that `out` does not hold
    written: Picker  # the operands that the launch writes to


class Shortcut:
    """Recognises a call with a plan's signature, faster than building that signature does."""

    def __init__(self, plan: Plan, operands: tuple[Any, ...], outs: int, settings: tuple[Any, ...]) -> None:
        assert _TensorGuards is not None
        self.plan, self._count, self._settings = plan, len(operands), settings
        self._others = picker([i for i, each in enumerate(operands) if not torch.is_tensor(each)])
        self._types = (*map(type, self._others(operands) + settings),)

        # The guard refuses to see one tensor twice, so a repeat is instead checked to be the same object.
        first: dict[int, int] = {}
        origins = {i: first.setdefault(id(each), i) for i, each in enumerate(operands) if torch.is_tensor(each)}
        rank = {i: position for position, i in enumerate(first.values())}
        self._twins = [(i, origin) for i, origin in origins.items() if origin != i]
        self._distinct = picker(list(rank))
        self._in_order = picker([rank[origins[i]] if i in origins else len(rank) + i for i in range(len(operands))])

        distinct = self._distinct(operands)
        sizes, strides = [list(tensor.shape) for tensor in distinct], [list(tensor.stride()) for tensor in distinct]
        self._guard = _TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        addresses = addresses_of(distinct)
        # An empty tensor's address may be 0, so it is left to the slower check.
        usual = [i for i, address in enumerate(addresses) if distinct[i].numel() and not address & 15]
        self._aligned = picker(usual)
        self._misaligned = [(i, address & 15) for i, address in enumerate(addresses) if i not in usual]
        own_outs = [position for i, position in rank.items() if i >= len(operands) - outs]
        self._out_origins = [(i, addresses.index(addresses[i])) for i in own_outs]

    def addresses_if_same(self, operands: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """`addresses_of(operands)`, or None for a call with another signature."""
        # The types come first. They keep 1, 1.0 and True apart, and an array from being compared with a number.
        if len(operands) != self._count or (*map(type, self._others(operands) + settings),) != self._types:
            return None
        distinct = self._distinct(operands)
        if settings != self._settings or not self._guard(*distinct):
            return None
        addresses = (*map(_address_of, distinct),)
        aligned = self._aligned(addresses)
        if gcd(16, *aligned) != 16 or not all(aligned):
            return None
        for i, misalignment in self._misaligned:
            if addresses[i] & 15 != misalignment:
                return None
        for i, origin in self._out_origins:
            if addresses.index(addresses[i]) != origin:
                return None
        for i, origin in self._twins:
            if operands[i] is not operands[origin]:
                return None
        return self._in_order(addresses + operands)


# Threads need no lock: each step on these dicts is atomic, and any entry is right for its key.
_known: dict[Hashable, tuple[Plan, Shortcut | None]] = {}
recent: dict[object, tuple[Shortcut, ...]] = {}  # for each operation, newest first


def recall(key: Hashable) -> Plan | None:
    return _known.get(key, (None, None))[0]


def remember(
    key: Hashable, operation: object, plan: Plan, operands: tuple[Any, ...], outs: int, settings: tuple[Any, ...]
) -> None:
    """Keep the plan of a call that no shortcut recognised, and have its shortcut tried first."""
    known, shortcut = _known.get(key, (None, None))
    if known is None and len(_known) >= MAX_PLANS:
        forget()
    # A shortcut also looks at modes and at `requires_grad`, so one that was tried has gone stale.
    if _TensorGuards and (shortcut is None or shortcut in recent.get(operation, ())):
        shortcut = Shortcut(plan, operands, outs, settings)
    _known[key] = plan, shortcut
    if shortcut:
        recent[operation] = (shortcut, *recent.get(operation, ())[: MAX_SHORTCUTS - 1])


def forget() -> None:
    _known.clear()
    recent.clear()
