"""A valid call of an operation at any size, for the tests that hold every operation to the same rules."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from testkit.buffers import assert_same_bits

SIZE = 21
INDEX_TYPES = torch.int32, torch.int64


@dataclass(frozen=True)
class Example:
    name: str
    function: Callable
    make: Callable[[int], dict]  # fresh random arguments on the CPU, with int32 indices and some padding
    writes: tuple[str, ...] = ()
    takes_out: bool = False
    out_is_first: bool = False  # of two results
    contiguous_rows: tuple[str, ...] = ()  # the caches that need them
    any_dtype: tuple[str, ...] = ()
    any_shape: tuple[str, ...] = ()
    tolerance: float = 0.0
    max_kernels: int = 3  # over all sizes
    launches: int = 1
    largest: int = 5000  # of the sizes that one `precompile` covers
    scratch: int = 0  # allocations besides the results

    def __str__(self):
        return self.name

    def indices_among(self, tensors):
        """The names of the integer inputs. All get hostile values, so give mere data another dtype."""
        inputs = (name for name in tensors if name not in self.writes and not is_out(name))
        return [name for name in inputs if tensors[name].dtype in INDEX_TYPES]

    def may_repeat(self, name):
        """Whether the result is still specified when every entry of this argument is the same."""
        written = name in self.writes or is_out(name)
        return not (written or name == "cu_seqlens" or (self.writes and name.endswith("slots")))

    def placed(self, arguments, place, layout):
        """Copies of the arguments, each as near to `layout` as the operation allows."""
        return map_tensors(
            arguments, lambda name, tensor: place(tensor, layout, contiguous_rows=name in self.contiguous_rows)
        )

    def outcome(self, arguments, function=None, **options):
        """Make the call, and list its results and the tensors it writes to."""
        returned = (function or self.function)(**arguments, **options)
        return [*as_tuple(returned), *(tensors_of(arguments)[name] for name in self.writes)]

    def expected(self, arguments):
        return self.outcome(map_tensors(arguments, lambda name, tensor: tensor.cpu().clone()), backend="torch")

    def assert_matches(self, outcome, expected):
        assert len(outcome) == len(expected) > 0
        for actual, wanted in zip(outcome, expected, strict=True):
            if self.tolerance:
                torch.testing.assert_close(actual.cpu(), wanted.cpu(), atol=self.tolerance, rtol=self.tolerance)
            else:
                assert_same_bits(actual, wanted)

    def with_out(self, arguments):
        """The arguments plus an `out` full of other values, if the operation takes one."""
        if not self.takes_out:
            return arguments
        results = self.expected(arguments)[: -len(self.writes) or None]
        outs = [torch.ones(result.shape).to(result.dtype) for result in results[: 1 if self.out_is_first else None]]
        return {**arguments, "out": outs[0] if len(outs) == 1 else tuple(outs)}


def core_cases(cases, *core):
    """Parameters of a test, of which the oldest and newest cell run only `core` on every change."""
    return [pytest.param(case, marks=[pytest.mark.core] * (case in core)) for case in cases]


def is_out(name):
    return name.partition("[")[0] == "out"


def as_tuple(value):
    return () if value is None else value if isinstance(value, tuple) else (value,)


def map_tensors(arguments, change):
    """Replace each tensor by `change(name, tensor)`. The items of a pair or list are named `out[0]`, and so on."""

    def changed(name, value):
        if isinstance(value, tuple | list):
            return type(value)(changed(f"{name}[{i}]", part) for i, part in enumerate(value))
        return change(name, value) if isinstance(value, torch.Tensor) else value

    return {name: changed(name, value) for name, value in arguments.items()}


def tensors_of(arguments):
    found = {}
    map_tensors(arguments, found.setdefault)
    return found


def replace(arguments, name, value):
    return map_tensors(arguments, lambda other, tensor: value if other == name else tensor)


def to_device(arguments, device):
    return map_tensors(arguments, lambda name, tensor: tensor.to(device, copy=True))


def hostile_indices(limit, dtype):
    """Values that are all padding for a range of `limit`, including some that land inside it if cut to 32 bits."""
    info = torch.iinfo(dtype)
    return [-1, -2, -limit, limit, limit + 1, info.min, info.max] + ([2**32, 1 - 2**32] if dtype == torch.int64 else [])


def random_slots(count, num_slots):
    """Distinct slots, every fifth of them padding."""
    slots = torch.randperm(num_slots, dtype=torch.int32)[:count]
    slots[1::10], slots[6::10] = -1, num_slots
    return slots


def random_cu_seqlens(requests, total):
    cuts = torch.randint(total + 1, (requests - 1,)).sort().values
    return torch.tensor([0, *cuts.tolist(), total], dtype=torch.int32)
