"""The rules that every operation follows. Each package subclasses these and provides an `example` fixture."""

import re

import pytest
import torch

from testkit.buffers import LAYOUTS, assert_same_bits, spread_past_int32
from testkit.examples import (
    INDEX_TYPES,
    SIZE,
    as_tuple,
    core_cases,
    hostile_indices,
    is_out,
    map_tensors,
    replace,
    tensors_of,
    to_device,
)


class ResultRules:
    @pytest.mark.parametrize("layout", core_cases(LAYOUTS, "sliced"))
    def test_any_strides(self, example, layout, backend, place):
        arguments = example.make(SIZE)
        placed = example.placed(example.with_out(arguments), place, layout)
        example.assert_matches(example.outcome(placed, backend=backend), example.expected(arguments))
        for name, tensor in tensors_of(arguments).items():
            if name not in example.writes:
                assert_same_bits(tensors_of(placed)[name], tensor)

    def test_stride_zero_inputs(self, example, backend, device):
        def broadcast(name, tensor):
            return tensor[-1:].expand(tensor.shape) if example.may_repeat(name) else tensor

        arguments = map_tensors(to_device(example.make(SIZE), device), broadcast)
        expected = example.expected(arguments)
        example.assert_matches(example.outcome(arguments, backend=backend), expected)

    @pytest.mark.parametrize("size", [0, 1, 2, 16, 130])
    def test_sizes(self, example, size, backend, place):
        arguments = example.make(size)
        placed = example.placed(arguments, place, "contiguous")
        example.assert_matches(example.outcome(placed, backend=backend), example.expected(arguments))

    def test_later_calls_use_their_own_tensors_and_sizes(self, example, device):
        for size in (SIZE, SIZE, SIZE + 6):
            arguments = example.make(size)
            outcome = example.outcome(to_device(arguments, device), backend="triton")
            example.assert_matches(outcome, example.expected(arguments))

    @pytest.mark.large
    def test_offsets_past_int32(self, example, device):
        arguments = example.make(SIZE)
        expected, arguments = example.expected(arguments), example.with_out(arguments)
        for name, tensor in tensors_of(arguments).items():
            for axis in range(1 if name in example.contiguous_rows else tensor.ndim):
                if tensor.shape[axis] >= 3:
                    spread = replace(to_device(arguments, device), name, spread_past_int32(tensor, axis, device))
                    example.assert_matches(example.outcome(spread, backend="triton"), expected)
                    del spread
                    torch.cuda.empty_cache()


class IndexRules:
    """For packages whose operations take indices."""

    @pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
    def test_hostile_indices_stay_inside_the_tensors(self, example, dtype, backend, place):
        valid = example.make(SIZE)
        for name in example.indices_among(tensors_of(valid)):
            tensor, values = valid[name], torch.tensor(hostile_indices(10**6, dtype), dtype=dtype)
            hostile = values[torch.randint(len(values), tensor.shape)]
            arguments = {**valid, name: torch.where(torch.rand(tensor.shape) < 0.5, hostile, tensor)}
            outcome = example.outcome(example.placed(arguments, place, "contiguous"), backend=backend)
            if name != "cu_seqlens":  # decreasing totals give unspecified results, and only the guards can tell
                example.assert_matches(outcome, example.expected(arguments))


class ArgumentRules:
    @staticmethod
    def assert_refused(example, arguments, error, message, backend):
        valid, bad = arguments
        before = {name: tensor.clone() for name, tensor in tensors_of(valid).items()}
        with pytest.raises(error, match=message):
            example.function(**{"backend": backend, **bad})
        for name, tensor in tensors_of(valid).items():
            assert_same_bits(tensor, before[name])

    @pytest.fixture
    def valid(self, example, backend, device):
        """Arguments like those of a call just made, since nothing remembered from it may let a bad one through."""
        arguments = example.with_out(example.make(SIZE))
        example.function(**to_device(arguments, device), backend=backend)
        return to_device(arguments, device)

    @pytest.mark.not_for_sanitizer
    def test_bad_tensors_are_refused(self, example, valid, backend):
        for name, tensor in tensors_of(valid).items():
            named = re.escape(name) + " must"
            faults = [("a string", TypeError, named)]
            if len(tensors_of(valid)) > 1:
                faults.append((tensor.to("meta"), ValueError, "must be on"))
            if name not in example.any_dtype:
                faults.append((tensor.double(), TypeError, named + " be .* got torch.float64"))
            if name not in example.any_shape:
                faults.append((tensor[None, None, None, None], ValueError, named))
            for value, error, message in faults:
                self.assert_refused(example, (valid, replace(valid, name, value)), error, message, backend)

    @pytest.mark.not_for_sanitizer
    def test_new_sizes_of_a_remembered_layout_are_checked_as_in_a_first_call(self, example, device):
        valid = to_device(example.with_out(example.make(SIZE)), device)
        example.function(**valid, backend="triton")
        for name, tensor in tensors_of(valid).items():
            for axis, size in enumerate(tensor.shape):
                for shorter in {0, max(size - 1, 0)}:  # a slice keeps the strides and the address
                    changed = replace(valid, name, tensor.narrow(axis, 0, shorter))
                    try:
                        example.function(**changed, backend="torch")
                    except ValueError as error:
                        self.assert_refused(example, (valid, changed), ValueError, re.escape(str(error)), "triton")

    @pytest.mark.not_for_sanitizer
    def test_bad_options_are_refused(self, example, valid, backend):
        faults = [("backend", "cuda", ValueError), ("backend", None, TypeError)]
        for name, value in valid.items():
            if isinstance(value, int | float | torch.dtype):
                faults += [(name, "1", TypeError), (name, [value], TypeError)]
            if isinstance(value, int):
                faults.append((name, float(value), TypeError))
        for name, value, error in faults:
            self.assert_refused(example, (valid, {**valid, name: value}), error, f"{name} must", backend)

    @pytest.mark.not_for_sanitizer
    def test_destinations(self, example, valid, backend):
        """They are written in place with a new version for autograd, and refused if they overlap themselves."""
        destinations = {n: t for n, t in tensors_of(valid).items() if n in example.writes or is_out(n)}
        for name, tensor in destinations.items():
            axis = next(axis for axis, size in enumerate(tensor.shape) if size > 1)
            bad = replace(valid, name, tensor.narrow(axis, 0, 1).expand(tensor.shape))
            self.assert_refused(example, (valid, bad), ValueError, "must not overlap itself", backend)
        versions = [tensor._version for tensor in destinations.values()]
        returned = example.function(**valid, backend=backend)
        assert all(tensor._version > old for tensor, old in zip(destinations.values(), versions, strict=True))
        if destinations:
            assert (returned[0] if example.out_is_first else returned) is valid.get("out")
        else:
            assert all(result.is_contiguous() for result in as_tuple(returned))

    @pytest.mark.not_for_sanitizer
    def test_out_that_starts_at_an_input_is_refused(self, example, valid, backend):
        outs = {name: tensor for name, tensor in tensors_of(valid).items() if is_out(name)}
        first, given = next(iter(tensors_of(valid).items()))
        for name, out in outs.items():
            buffer = given.new_zeros(given.nbytes + out.nbytes, dtype=torch.uint8)
            views = [buffer[: each.nbytes].view(each.dtype).view(each.shape) for each in (given, out)]
            bad = replace(replace(valid, first, views[0]), name, views[1])
            self.assert_refused(example, (valid, bad), ValueError, f"out must not overlap {first}", backend)
        assert bool(outs) == example.takes_out
