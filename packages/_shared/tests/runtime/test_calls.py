"""The path of a call, through kv-copy's copy of the run time. Each package's rule tests cover its own copy."""

import gc
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kv_copy
from kv_copy._gather import gather_op
from kv_copy._runtime import operation
from testkit.readme import run_python
from testkit.runtime import count_plans, forget_plans

pytestmark = [pytest.mark.core, pytest.mark.not_for_sanitizer]
CALL = "import torch, kv_copy; kv_copy.gather(torch.ones(2, 2), torch.tensor([0]), backend={!r})"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_missing_triton_is_an_error_rather_than_a_fallback(backend):
    process = run_python("import sys; sys.modules['triton'] = None; " + CALL.format(backend), TRITON_INTERPRET="1")
    assert "RuntimeError: the Triton back end needs Triton" in process.stderr


def test_switching_the_interpreter_on_too_late_is_explained():
    process = run_python("import os, triton; os.environ['TRITON_INTERPRET'] = '1'; " + CALL.format("auto"))
    assert "RuntimeError: TRITON_INTERPRET=1 was set after Triton was imported" in process.stderr


def test_the_unmended_interpreter_rounds_to_bfloat16_as_a_gpu_does():
    code = """
import torch, kv_copy
cache, slots, parts = torch.zeros(2, 656, dtype=torch.uint8), torch.arange(2), torch.randn(2, 576).split(512, 1)
def outcome(**backend):
    kv_copy.scatter_mla_fp8(cache, slots, *parts, **backend)
    fp8 = {"scale": 0.3, "dtype": torch.bfloat16, "cache_dtype": torch.float8_e4m3fn}
    return kv_copy.gather_mla_fp8(cache, slots, **backend), kv_copy.gather(cache[:, :512], slots, **fp8, **backend)
assert all(map(torch.equal, outcome(backend="triton"), outcome(backend="torch")))
"""
    process = run_python(code, TRITON_INTERPRET="1")
    assert process.returncode == 0, process.stderr


def test_a_failing_kernel_raises(monkeypatch, device):
    def fail(*arguments, **options):
        raise RuntimeError("launch failed")

    forget_plans()
    kernel_type = type(import_module("kv_copy._kernels.gather").gather_kernel)
    for method in ("__getitem__", "warmup"):  # the first launches in the interpreter, and the second compiles
        monkeypatch.setattr(kernel_type, method, fail, raising=False)
    with pytest.raises(RuntimeError, match="launch failed"):
        kv_copy.gather(torch.ones(2, 2, device=device), torch.tensor([0], device=device))


def test_remembered_layouts_are_bounded(monkeypatch, device):
    monkeypatch.setattr(operation, "MAX_LAYOUTS", 10)
    forget_plans()
    for width in range(1, 15):
        assert kv_copy.gather(torch.ones(2, width, device=device), torch.tensor([0], device=device)).sum() == width
        assert len(gather_op.planners) == min(width, 10)
        assert len(gather_op._recent) == min(width, operation.MAX_RECENT_LAYOUTS)


def test_the_last_layout_used_is_tried_first(device):
    forget_plans()
    caches, slots = [torch.ones(2, width, device=device) for width in (2, 4, 8)], torch.arange(2, device=device)
    for cache in caches * 2:
        kv_copy.gather(cache, slots, backend="triton")
        assert gather_op._recent[0][1].layouts[0].sizes[1] == cache.shape[1]
    assert len(gather_op._recent) == len(caches)


def test_numpy_integers_and_tensor_subclasses(backend, device):
    class Subclass(torch.Tensor):
        pass

    cache, slots = torch.zeros(2, 1, device=device), torch.tensor([0, 1], device=device)
    src = torch.ones(2, 1, device=device).as_subclass(Subclass)
    kv_copy.scatter(torch.nn.Parameter(cache), slots, src, skip_slot=np.int64(1), backend=backend)
    assert cache.flatten().tolist() == [1, 0]


def test_a_subclass_sees_every_call(device):
    class Subclass(torch.Tensor):
        pass

    cache, slots = torch.ones(2, 4, device=device).as_subclass(Subclass), torch.tensor([0], device=device)
    assert [type(kv_copy.gather(cache, slots)) for _ in range(3)] == [Subclass] * 3


def test_strides_that_follow_an_axis_that_was_indexed_away_share_a_layout(device):
    cache, slots = torch.zeros(2, 3, 16, device=device), torch.tensor([1, 0], device=device)
    forget_plans()
    for length in range(2, 9):
        last_tokens = torch.randn(2, 3, length, 16, device=device)[:, :, -1]
        kv_copy.scatter(cache, slots, last_tokens)
        assert torch.equal(cache, last_tokens.flip(0))
    assert count_plans() == 1


def test_tensors_with_no_memory_give_shapes():
    assert kv_copy.gather(torch.ones(4, 8, device="meta"), torch.zeros(3, device="meta").int()).shape == (3, 8)
    with FakeTensorMode():
        assert kv_copy.gather(torch.ones(4, 8), torch.zeros(3).int()).shape == (3, 8)


@pytest.mark.parametrize("transform", ["make_fx", "functionalize", "export"])
def test_other_ways_of_tracing_see_the_call(transform, device):
    class Gather(torch.nn.Module):
        def forward(self, cache, slots):
            return kv_copy.gather(cache, slots)

    cache, slots = torch.arange(8.0, device=device).view(2, 4), torch.tensor([1], device=device)
    kv_copy.gather(cache, slots)
    transformed = {
        "make_fx": lambda: make_fx(Gather())(cache, slots),
        "functionalize": lambda: torch.func.functionalize(Gather()),
        "export": lambda: torch.export.export(Gather(), (cache, slots), strict=False).module(),
    }[transform]()
    assert transformed(cache + 1, slots - 1).tolist() == [[1, 2, 3, 4]]


def test_a_tensor_whose_memory_was_freed_is_refused(backend, device):
    cache, slots = torch.ones(2, 4, device=device), torch.tensor([1], device=device)
    kv_copy.gather(cache, slots, backend=backend)
    views = cache[1:], cache[1:, 1:]  # the first has the layout that is remembered
    cache.untyped_storage().resize_(0)  # as FSDP does to a parameter between its uses
    for freed in (cache, *views):
        with pytest.raises(ValueError, match="cache must have memory"):
            kv_copy.gather(freed, slots, backend=backend)


def test_checks_hold_while_another_thread_compiles(monkeypatch, device):
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True, raising=False)
    cache, slots = torch.ones(2, 4, device=device), torch.tensor([1], device=device)
    with pytest.raises(TypeError, match="paged must be True or False"):
        kv_copy.gather(cache, slots, paged=0)
    with pytest.raises(ValueError, match="cache must hold its values in memory"):
        kv_copy.gather(torch._neg_view(cache), slots)


def test_inference_mode(backend, device):
    with torch.inference_mode():
        cache = torch.zeros(2, 1, device=device)
        kv_copy.scatter(cache, torch.tensor([1], device=device), cache[:1] + 1, backend=backend)
    assert cache.flatten().tolist() == [0, 1]


def test_sparse_tensors_are_refused():
    with pytest.raises(TypeError, match="cache must be a dense tensor"):
        kv_copy.gather(torch.ones(2, 2).to_sparse(), torch.tensor([0]))


def test_a_tensor_given_twice_is_not_confused_with_two(device):
    def write(k, v):
        kv_copy.scatter_kv(*caches, slots, k, v, backend="triton")
        return caches.flatten().tolist()

    caches, slots = torch.zeros(2, 1, 4, device=device), torch.tensor([0], device=device)
    ones, twos = (torch.full((1, 4), value, device=device) for value in (1.0, 2.0))
    for k, v in [(ones, ones), (ones, ones), (ones, twos), (twos, twos), (twos, ones)]:
        assert write(k, v) == k[0].tolist() + v[0].tolist()


def test_a_remembered_out_is_still_refused_where_it_overlaps(device):
    cache, slots = torch.ones(2, 4, device=device), torch.tensor([1, 0], device=device)
    for _ in range(2):
        kv_copy.gather(cache, slots, out=torch.zeros_like(cache))
    for out in (cache, cache[:]):
        with pytest.raises(ValueError, match="out must not overlap cache"):
            kv_copy.gather(cache, slots, out=out)


def test_generated_code_follows_the_callers_mode(monkeypatch, device):
    arguments = torch.ones(2, 2, device=device), torch.tensor([0], device=device)
    kv_copy.gather(*arguments)
    with torch.inference_mode():
        arguments, plans = [tensor.clone() for tensor in arguments], count_plans()
        kv_copy.gather(*arguments)
        assert count_plans() == plans
        monkeypatch.delattr(operation.Operation, "_run")
        assert kv_copy.gather(*arguments).tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_remembered_call_still_raises_in_backward_or_for_a_tangent(dtype, device):
    cache, slots = torch.ones(2, 2, dtype=dtype, device=device, requires_grad=True), torch.tensor([0], device=device)
    with torch.no_grad():
        kv_copy.gather(cache, slots)
    for gather in (kv_copy.gather, kv_copy.gather, kv_copy.reference.gather):
        residual = gather(cache, slots).add_(cache[:1])
        with pytest.raises(RuntimeError, match=r"^a call to kv_copy cannot give this gradient.*cache\[slots\]"):
            residual.real.sum().backward()
    kv_copy.gather(cache.detach(), slots)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode tangent"):
        kv_copy.gather(forward_ad.make_dual(cache.detach(), torch.ones_like(cache)), slots)


def test_an_exported_call_raises_in_backward(device):
    class Gather(torch.nn.Linear):
        def forward(self, slots):
            return kv_copy.gather(self.weight, slots)

    slots = torch.tensor([1], device=device)
    rows = torch.export.export(Gather(2, 2, device=device), (slots,), strict=False).module()(slots)
    with pytest.raises(RuntimeError, match="cannot give this gradient"):
        rows.sum().backward()


def test_a_torch_without_its_private_parts_gives_the_same_results():
    code = """
import sys, torch
from unittest.mock import patch
from contextlib import ExitStack
with ExitStack() as stack:  # torch itself needs them, so they are missing only while the package is imported
    for name in "_increment_version _len_torch_dispatch_stack _are_functorch_transforms_active _cuda_getDevice".split():
        stack.enter_context(patch.object(torch._C, name, None, create=True))
    for name in ("TensorGuards", "_empty_strided_cuda"):
        stack.enter_context(patch.object(torch._C._dynamo.guards, name, None))
    level = torch.autograd.forward_ad.__dict__.pop("_current_level")
    import kv_copy
    torch.autograd.forward_ad._current_level = level
assert kv_copy._runtime.private.TensorGuards is None
cache = torch.zeros(4, 2)
for count in (1, 2, 3):
    version = cache._version
    kv_copy.scatter(cache, torch.arange(count), torch.full((count, 2), 1.0 * count))
    assert cache._version > version
    assert kv_copy.gather(cache, torch.arange(count)).eq(count).all()
assert len(kv_copy._gather.gather_op.planners[0].plans) == 1
try:
    torch.vmap(lambda each: kv_copy.gather(each, torch.arange(2)))(cache[None].requires_grad_()).sum().backward()
except RuntimeError as error:
    sys.exit("cannot give this gradient" not in str(error))
sys.exit("no error")
"""
    process = run_python(code, TRITON_INTERPRET="1")
    assert process.returncode == 0, process.stderr


def test_precompile_refuses_what_is_not_a_call_of_the_package(device):
    cache, slots = torch.ones(2, 2, device=device), torch.tensor([0], device=device)
    with pytest.raises(TypeError, match="function must be one of kv_copy's functions, got str"):
        kv_copy.precompile("gather", cache, slots)
    with pytest.raises(ValueError, match="function must be one of kv_copy's functions"):
        kv_copy.precompile(torch.Tensor.zero_, cache)
    with pytest.raises(TypeError, match=r"slots must be torch.int32 or torch.int64"):
        kv_copy.precompile(kv_copy.gather, cache, slots.float())
    assert cache.all()


@pytest.mark.compiler
def test_precompile_covers_a_drop_in_and_a_call_that_reads_its_result(offline):
    driver, cache = offline(compiling=False), torch.zeros(64, 2, 8, dtype=torch.float16)
    random_state = torch.get_rng_state()
    kv_copy.precompile(kv_copy.compat.copy_kv_cache_to_dest, torch.ones(40, 2, 8), torch.arange(40), cache)
    kv_copy.precompile(kv_copy.check_slots, torch.arange(40), 64)
    assert len({kernel.function for kernel in driver.looked_up}) == 2
    assert not driver.launches
    assert not cache.any()
    assert torch.equal(random_state, torch.get_rng_state())
    driver.looked_up.clear()
    with torch.inference_mode():
        for tokens in range(40):  # slices of the slots start anywhere
            kv_copy.compat.copy_kv_cache_to_dest(torch.ones(tokens, 2, 8), torch.arange(40)[40 - tokens :], cache)
    assert (len(driver.launches), driver.looked_up) == (39, [])


@pytest.mark.compiler
def test_new_sizes_leave_nothing_for_the_garbage_collector(offline):
    driver, cache, slots = offline(compiling=False), torch.ones(2, 8), torch.zeros(2000, dtype=torch.int32)
    kv_copy.precompile(kv_copy.gather, cache, slots)
    kv_copy.gather(cache, slots)
    driver.launches = deque(maxlen=1)
    gc.collect()
    before = len(gc.get_objects())
    for tokens in range(2000):
        kv_copy.gather(cache, slots[:tokens])
    assert len(gc.get_objects()) - before < 20


@pytest.mark.compiler
def test_sizes_past_int32_get_a_kernel_of_their_own(offline):
    driver, slots = offline(compiling=False), torch.zeros(1, dtype=torch.int64)
    for num_slots in (5, 2**31 - 1, 2**31, 2**40, 7):
        kv_copy.gather(torch.ones(1, 8).expand(num_slots, -1), slots)
    narrow, _, wide, *_ = functions = [launch.function for launch in driver.launches]
    assert functions == [narrow, narrow, wide, wide, narrow]
    assert narrow != wide


@pytest.mark.compiler
def test_threads_share_plans_while_they_are_evicted(offline, monkeypatch):
    def call(tokens):
        cache, slots = torch.ones(2, 4096 * (1 + tokens % 4)), torch.zeros(tokens, dtype=torch.int32)
        kv_copy.gather(cache, slots)
        return cache, slots

    driver, interval = offline(compiling=False), sys.getswitchinterval()
    monkeypatch.setattr(operation, "MAX_LAYOUTS", 3)
    monkeypatch.setattr(operation, "MAX_RECENT_LAYOUTS", 2)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            calls = list(pool.map(call, torch.randint(2, 10, (500,)).tolist()))
    finally:
        sys.setswitchinterval(interval)
    launched = sorted((launch.arguments[0], launch.grid[0]) for launch in driver.launches)
    assert launched == sorted((cache.data_ptr(), cache.shape[1] // 1024 * len(slots)) for cache, slots in calls)


@pytest.mark.compiler
@pytest.mark.parametrize("reason", ["another GPU", "hook", "instrumentation"])
def test_triton_launches_for_itself_while_a_direct_launch_would_be_wrong(reason, offline, monkeypatch):
    import triton

    driver, arguments = offline(), (torch.ones(2, 2), torch.tensor([0]))

    def goes_through_triton():
        driver.looked_up.clear()
        kv_copy.gather(*arguments)
        return bool(driver.looked_up)

    kv_copy.gather(*arguments)
    assert not goes_through_triton()
    with monkeypatch.context() as patch:
        if reason == "another GPU":
            patch.setattr(driver, "device", 99)
        elif reason == "hook":
            patch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
        else:  # it changes what is compiled, so it matters only until the code is generated
            patch.setattr(import_module("kv_copy._runtime.launch"), "is_instrumented", lambda: True)
            forget_plans()
        assert [goes_through_triton(), goes_through_triton()] == [True, True]
    kv_copy.gather(*arguments)
    assert not goes_through_triton()


@pytest.mark.compiler
def test_the_bare_launcher_gets_what_this_tritons_wrapper_would_give_it(offline):
    from triton.backends.nvidia.driver import CudaLauncher

    offline()
    bare_launcher, calls = import_module("kv_copy._runtime.launch").bare_launcher, []
    wrapper = CudaLauncher.__new__(CudaLauncher)  # its constructor needs the GPU's driver
    vars(wrapper).update(
        dict.fromkeys(["global_scratch_size", "profile_scratch_size", "gsan_enabled"], 0),
        **{name: name for name in ["launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature"]},
        global_scratch_align=1,
        profile_scratch_align=1,
        launch=lambda *arguments: calls.append(arguments),
    )
    compiled, arguments = SimpleNamespace(run=wrapper, function=5, packed_metadata=(4, 1)), (4096, None, (1, 2))
    launcher, settings, nested = bare_launcher(compiled)
    wrapper(3, 1, 1, 7, 5, (4, 1), None, None, None, *arguments)
    assert launcher is wrapper.launch
    assert calls == [(3, 1, 1, 7, *settings, *((arguments,) if nested else arguments))]
    wrapper.global_scratch_size = 64
    assert bare_launcher(compiled)[0] is wrapper
