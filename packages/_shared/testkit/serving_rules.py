"""What a serving engine needs of every operation: safely remembered plans, tracing, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from testkit.buffers import as_bytes, assert_same_bits
from testkit.examples import SIZE, as_tuple, map_tensors, tensors_of, to_device


class _OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not operator.is_view:  # which a check may take
            self.calls.append((operator, arguments))
        return operator(*arguments, **(options or {}))


class ServingRules:
    def test_opcheck(self, example, device, trace, monkeypatch):
        # Its two comparisons must take the examples: they hold NaN, and fp8, which `allclose` lacks.
        monkeypatch.setattr(torch.testing, "assert_close", partial(torch.testing.assert_close, equal_nan=True))
        monkeypatch.setattr(torch, "allclose", lambda a, b, **options: torch.equal(as_bytes(a), as_bytes(b)))
        arguments = example.make(5)
        for given in [arguments, example.with_out(arguments)][: 1 + example.takes_out]:
            given = to_device(given, device)
            example.function(**given, backend="triton")  # a mode must also see a call whose plan is remembered
            with _OperatorCalls() as seen:
                example.function(**given, backend="triton")
            ((operator, operator_arguments),) = seen.calls
            assert set(torch.library.opcheck(operator, operator_arguments).values()) == {"SUCCESS"}

    @pytest.mark.core
    def test_torch_compile(self, example, device, trace):
        compiled = trace(example.function)
        for size, give_out in [(SIZE, False), (SIZE + 8, False), (SIZE, True)]:
            arguments = example.make(size)
            given = to_device(example.with_out(arguments) if give_out else arguments, device)
            example.assert_matches(example.outcome(given, compiled, backend="triton"), example.expected(arguments))

    def test_numpy_scalars_do_as_pythons(self, example, device, trace):
        arguments = example.make(5)
        numbers = {name: np.array(value)[()] for name, value in arguments.items() if type(value) in (int, float)}
        if not numbers:
            pytest.skip("it takes no number")
        for function in (example.function, trace(example.function)):
            given = to_device(arguments, device) | numbers
            with torch._dynamo.config.patch(capture_scalar_outputs=torch.__version__ < "2.10"):
                outcome = example.outcome(given, function, backend="triton")
            example.assert_matches(outcome, example.expected(arguments))

    @pytest.mark.gpu
    @pytest.mark.allocator
    def test_precompile_writes_nothing_and_loads_the_kernels(self, example, device, package, monkeypatch):
        import triton

        given = to_device(example.with_out(example.make(SIZE)), device)
        before = map_tensors(given, lambda name, tensor: tensor.clone())
        package.precompile(example.function, **given)
        for name, tensor in tensors_of(given).items():
            assert_same_bits(tensor, tensors_of(before)[name])
        monkeypatch.delattr(triton.JITFunction, "run")
        for size in (SIZE, 16, 1):
            arguments = example.make(size)
            outcome = example.outcome(to_device(example.with_out(arguments), device))
            example.assert_matches(outcome, example.expected(arguments))

    @pytest.mark.gpu
    @pytest.mark.allocator
    def test_cuda_graph_of_an_unseen_shape_replays_with_new_values(self, example, device):
        static, graph = to_device(example.make(83), device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # capture also fails on any synchronisation
            outcome = example.outcome(static)
        for _ in range(2):
            arguments = example.make(83)
            for name, tensor in tensors_of(arguments).items():
                tensors_of(static)[name].copy_(tensor)
            graph.replay()
            example.assert_matches(outcome, example.expected(arguments))

    @pytest.mark.gpu
    @pytest.mark.not_for_sanitizer
    def test_threads_use_their_own_streams(self, example, device):
        def call(arguments):
            with torch.cuda.stream(torch.cuda.Stream()):
                ready = to_device(arguments, device)
                late = map_tensors(ready, lambda name, tensor: torch.zeros_like(tensor))
                torch.cuda._sleep(10**7)  # a launch on any other stream would run before the copies
                map_tensors(late, lambda name, tensor: tensor.copy_(tensors_of(ready)[name]))
                return [tensor.cpu() for tensor in example.outcome(late)]

        calls = [example.make(SIZE) for _ in range(12)]
        with ThreadPoolExecutor(4) as pool:
            for arguments, outcome in zip(calls, pool.map(call, calls), strict=True):
                example.assert_matches(outcome, example.expected(arguments))

    @pytest.mark.gpu
    @pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
    def test_gpu_that_is_not_the_current_one(self, example):
        for index in (0, 1, 1):
            arguments = example.make(SIZE)
            outcome = example.outcome(to_device(arguments, torch.device("cuda", index)))
            example.assert_matches(outcome, example.expected(arguments))
            assert torch.cuda.current_device() == 0

    @pytest.mark.gpu
    @pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
    @pytest.mark.allocator
    def test_allocates_only_its_results_and_so_copies_no_cache(self, example, compiled, device, trace):
        function = trace(example.function) if compiled else example.function
        function(**to_device(example.make(SIZE), device))
        arguments = to_device(example.make(SIZE), device)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        results = as_tuple(function(**arguments))
        made = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        floats = sum(isinstance(value, float) for value in arguments.values())  # compiled, one may become a tensor
        assert 0 <= made - len(results) - example.scratch <= floats * compiled
