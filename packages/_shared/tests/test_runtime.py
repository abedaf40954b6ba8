"""The shared run-time code, through one package's copy of it. The rule tests cover it in every package."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import kv_copy
import nsa_index_cache
from kv_copy._runtime import operation
from testkit.readme import run_python

CALL = "import torch, kv_copy; kv_copy.gather(torch.ones(2, 2), torch.tensor([0]), backend={!r})"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_missing_triton_is_an_error_rather_than_a_fallback(backend):
    process = run_python("import sys; sys.modules['triton'] = None; " + CALL.format(backend), TRITON_INTERPRET="1")
    assert "RuntimeError: the Triton back end needs Triton" in process.stderr


def test_switching_the_interpreter_on_too_late_is_explained():
    process = run_python("import os, triton; os.environ['TRITON_INTERPRET'] = '1'; " + CALL.format("auto"))
    assert "RuntimeError: TRITON_INTERPRET=1 was set after Triton was imported" in process.stderr


def test_a_failing_kernel_raises(monkeypatch, device):
    def fail(*arguments, **options):
        raise RuntimeError("launch failed")

    operation.plans.clear()
    monkeypatch.setattr("kv_copy._kernels.gather.gather_kernel.run", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        kv_copy.gather(torch.ones(2, 2, device=device), torch.tensor([0], device=device))


def test_remembered_plans_are_bounded(monkeypatch, device):
    monkeypatch.setattr(operation, "MAX_PLANS", 3)
    for count in range(1, 9):
        rows = kv_copy.gather(torch.ones(2, 2, device=device), torch.zeros(count, dtype=torch.int32, device=device))
        assert rows.sum() == 2 * count
        assert 1 <= len(operation.plans) <= 3


def test_numpy_integers_and_tensor_subclasses(backend, device):
    class Subclass(torch.Tensor):
        pass

    cache, slots = torch.zeros(2, 1, device=device), torch.tensor([0, 1], device=device)
    src = torch.ones(2, 1, device=device).as_subclass(Subclass)
    kv_copy.scatter(torch.nn.Parameter(cache), slots, src, skip_slot=np.int64(1), backend=backend)
    assert cache.flatten().tolist() == [1, 0]


def test_tensors_with_no_memory_give_shapes():
    assert kv_copy.gather(torch.ones(4, 8, device="meta"), torch.zeros(3, device="meta").int()).shape == (3, 8)
    with FakeTensorMode():
        assert kv_copy.gather(torch.ones(4, 8), torch.zeros(3).int()).shape == (3, 8)


def test_inference_mode(backend, device):
    with torch.inference_mode():
        cache = torch.zeros(2, 1, device=device)
        kv_copy.scatter(cache, torch.tensor([1], device=device), cache[:1] + 1, backend=backend)
    assert cache.flatten().tolist() == [0, 1]


def test_sparse_tensors_are_refused():
    with pytest.raises(TypeError, match="cache must be a dense tensor"):
        kv_copy.gather(torch.ones(2, 2).to_sparse(), torch.tensor([0]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kv_copy", "nsa_index_cache"])
def test_a_compiled_write_does_not_copy_the_cache(name, device, trace):
    cache, slots = nsa_index_cache.allocate(8192, device=device), torch.tensor([1], device=device)
    write, arguments = {
        "kv_copy": (kv_copy.scatter, [cache[:1] + 1]),
        "nsa_index_cache": (nsa_index_cache.store, [None, torch.ones(1, device=device)]),
    }[name]
    compiled = trace(write)
    compiled(cache.clone(), slots, *arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(cache, slots, *arguments)
    assert torch.cuda.max_memory_allocated() - before < cache.numel() // 10
    assert cache.any()


@pytest.mark.compiler
def test_triton_launches_for_itself_on_another_device_or_under_a_hook(offline, monkeypatch):
    import triton

    driver, arguments = offline(), (torch.ones(2, 2), torch.tensor([0]))

    def goes_through_triton():
        driver.bound.clear()
        kv_copy.gather(*arguments)
        return bool(driver.bound)

    assert [goes_through_triton(), goes_through_triton()] == [True, False]
    driver.device = 99
    assert goes_through_triton()
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
    assert goes_through_triton()
