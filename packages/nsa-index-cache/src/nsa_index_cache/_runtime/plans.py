# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""What is remembered from a call, and the two ways in which a repeat of it is recognised."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .checks import Result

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


def signature(operands: tuple[Any, ...], outs: int) -> list[Any] | None:
    """All that checks, tiles and Triton's specialisation take from the operands, or None for an unusual operand."""
    found: list[Any] = []
    addresses = []
    for operand in operands:
        if type(operand) in _PLAIN_TENSORS:
            addresses.append(address := operand.data_ptr())
            found += (operand.shape, operand.stride(), operand.dtype, operand.device, address & 15, operand.is_neg())
        elif operand is None or type(operand) in (float, bool):  # a number goes to the kernel with each call
            addresses.append(0)
        else:
            return None
    # For each `out`, the first operand that starts where it does.
    return [*found, *map(addresses.index, addresses[len(addresses) - outs :])]


class Shortcut:
    """Recognises operands with a known signature in a third of the time that `signature` takes."""

    __slots__ = ("_aligned", "_distinct", "_guard", "_in_order", "_misaligned", "_out_origins", "_twins")

    def __init__(self, operands: tuple[Any, ...], outs: int) -> None:
        assert _TensorGuards is not None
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
        self._aligned = picker([i for i, address in enumerate(addresses) if not address & 15])
        self._misaligned = [(i, address & 15) for i, address in enumerate(addresses) if address & 15]
        own_outs = [position for i, position in rank.items() if i >= len(operands) - outs]
        self._out_origins = [(i, addresses.index(addresses[i])) for i in own_outs]

    def addresses_if_same(self, operands: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """`addresses_of(operands)` if they have the signature. Their types must be known to be the same."""
        distinct = self._distinct(operands)
        if not self._guard(*distinct):
            return None
        addresses = (*map(_address_of, distinct),)
        if gcd(16, *self._aligned(addresses)) != 16:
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


class Plan(NamedTuple):
    """All that follows from a call's signature. It refers to no tensor."""

    launch: Callable[[tuple[Any, ...], tuple[Any, ...]], None]  # takes the operands and their addresses
    results: Sequence[Result]  # to allocate; none if the call has `out`
    device: torch.device
    written: Picker  # the operands that the launch writes to


class Known(NamedTuple):
    settings: tuple[Any, ...]  # all of the signature that is not in the tensors
    shortcut: Shortcut | None
    plan: Plan


# Threads need no lock: entries never change, and each step on these dicts is atomic.
_known: dict[Hashable, Known] = {}
recent: dict[object, tuple[Known, ...]] = {}  # for each operation, those whose shortcuts are tried, newest first


def recall(key: Hashable, operation: object, operands: tuple[Any, ...], outs: int) -> Plan | None:
    known = _known.get(key)
    if known is None:
        return None
    others = recent.get(operation, ())
    if any(other is known for other in others):
        # Its shortcut, which also looks at modes and at `requires_grad`, missed. So make one for today's calls.
        remember(key, operation, operands, outs, known.settings, known.plan)
    elif known.shortcut:
        recent[operation] = (known, *others[: MAX_SHORTCUTS - 1])
    return known.plan


def remember(
    key: Hashable, operation: object, operands: tuple[Any, ...], outs: int, settings: tuple[Any, ...], plan: Plan
) -> None:
    if len(_known) >= MAX_PLANS:
        forget()
    known = _known[key] = Known(settings, Shortcut(operands, outs) if _TensorGuards else None, plan)
    if known.shortcut:
        recent[operation] = (known, *recent.get(operation, ())[: MAX_SHORTCUTS - 1])


def forget() -> None:
    _known.clear()
    recent.clear()
