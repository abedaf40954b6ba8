# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""A plan: the kernels that a call launches, with each argument bound by name. It is data, and prints as such."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch

from .sizes import Size, fixed

# The type of a group's field that one compiled kernel serves at any value or alignment. It is what
# `do_not_specialize` is for a parameter, and Triton applies that to no member of a tuple.
Unspecialized = Annotated[Any, "unspecialized"]

COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")


@dataclass(frozen=True, eq=False)
class Result:
    """A tensor that an operation returns, and so what its `out=` must be."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # of a new one; contiguous by default

    def allocate(self, device: torch.device) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True, eq=False, repr=False)
class Ref:
    """A pointer to the tensor of this name: an argument, a result, or scratch."""

    name: str
    dtype: torch.dtype
    address: Any = 0  # a `Size` for an argument. New tensors are always aligned
    storage_bytes: int = 0
    view: Any = None  # the Triton type of its elements, if not `dtype`
    scratch: Result | None = None

    def __repr__(self) -> str:
        return self.name if self.view is None else f"{self.name} as {self.view}"


class Descriptor(NamedTuple):
    """A TMA descriptor, which a Gluon kernel takes as a parameter of its own. It is encoded anew for each call."""

    base: Any  # a tensor, which must start on a 16-byte boundary
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    BLOCK: tuple[int, ...]  # what one copy moves
    LAYOUT: Any  # of that block in shared memory

    def for_triton(self) -> Any:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        return TensorDescriptor(self.base, list(self.shape), list(self.strides), list(self.BLOCK), self.LAYOUT)


def scratch(name: str, elements: int, dtype: torch.dtype) -> Ref:
    """Memory for passing data between launches. It is new in each call, since streams could not share it."""
    return Ref(name, dtype, scratch=Result(name, (elements,), dtype))


def pointer(tensor: Any, view: Any = None) -> Any:
    """A kernel argument for an optional tensor, whose elements the kernel takes to be of type `view`."""
    return None if tensor is None else Ref(**vars(tensor.ref) | {"view": view})


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """Apply a function to an argument, or to everything within a group of them."""
    if not isinstance(argument, tuple):
        return function(argument)
    return rebuilt(argument, [map_leaves(function, member) for member in argument])


def rebuilt(group: Any, members: list[Any]) -> Any:
    return group._make(members) if hasattr(group, "_fields") else tuple(members)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from leaves(member)
    else:
        yield argument


def _bound(name: str, argument: Any) -> Any:
    if name.isupper():  # a constant of the compiled kernel
        return map_leaves(fixed, argument)
    if isinstance(argument, tuple):
        names = getattr(argument, "_fields", [name] * len(argument))
        return rebuilt(argument, list(map(_bound, names, argument)))
    return pointer(argument) if isinstance(argument, torch.Tensor) else argument


class Launch:
    """A kernel, its one-dimensional grid, and by name its arguments and Triton's compiler options.

    The kernel's last parameter, `OVERLAP`, is bound when it is compiled.
    """

    def __init__(self, kernel: Any, programs: int, /, **given: Any) -> None:
        names = kernel.arg_names[:-1]
        self.kernel, self.name, self.programs = kernel, kernel.fn.__name__, programs
        if unknown := given.keys() - {*names, *COMPILER_OPTIONS}:
            raise TypeError(f"{self.name} has no parameter {', '.join(sorted(unknown))}")
        if unbound := [name for name in names if name not in given]:
            raise TypeError(f"{self.name} needs an argument for {', '.join(unbound)}")
        self.arguments = {name: _bound(name, given[name]) for name in names}
        self.options = {name: given[name] for name in COMPILER_OPTIONS if given.get(name) is not None}

    def __repr__(self) -> str:
        lines = [f"    {name}={value!r},\n" for name, value in (self.arguments | self.options).items()]
        return f"{self.name}[{self.programs}](\n{''.join(lines)})"


class Fill(NamedTuple):
    """A step that sets every element of a new tensor."""

    target: Ref
    value: int


Step = Launch | Fill


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What to do for the calls of one layout whose free sizes meet `conditions`. It refers to no tensor."""

    conditions: tuple[Size, ...]
    results: tuple[Result, ...]  # those that `out` does not hold
    steps: tuple[Step, ...]

    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def allocations(self) -> list[Result]:
        used = leaves(tuple(step if isinstance(step, Fill) else (*step.arguments.values(),) for step in self.steps))
        return [*self.results, *{each.name: each.scratch for each in used if getattr(each, "scratch", None)}.values()]

    def __repr__(self) -> str:
        conditions = [f"if {condition}" for condition in self.conditions]
        allocations = [f"{each.name} = empty({list(each.shape)}, {each.dtype})" for each in self.allocations()]
        return "\n".join([*conditions, *allocations, *map(repr, self.steps)])
