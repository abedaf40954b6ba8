"""The pytest plugin that picks a layer and provides the fixtures.

Kernels run on the GPU if there is one, and in Triton's interpreter otherwise. With `--compiler` they are compiled
for other GPUs and not run.
"""

import gc
import os
import sys
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

import testkit
from testkit.buffers import CACHING_ALLOCATOR, Arena, poison
from testkit.runtime import forget_plans, runtime_modules

pytest.register_assert_rewrite(
    *(f"testkit.{each.name}" for each in iter_modules(testkit.__path__) if f"testkit.{each.name}" not in sys.modules)
)

# That leaves Hopper, and the GPU of each maker that has the least shared memory.
TARGETS_THAT_QUICK_SKIPS = ("sm_80", "sm_89", "sm_100", "sm_120")
LARGE_TEST_BYTES = 24 * 2**30  # with a share of what the other tests take meanwhile


def pytest_addoption(parser):
    parser.addoption("--compiler", action="store_true", help="run only the tests that compile kernels offline")
    parser.addoption("--quick", action="store_true", help="compile for three GPUs, and not every variant of a kernel")
    parser.addoption("--kernels-only", action="store_true", help="leave out the torch back end and torch.compile")
    parser.addoption("--older-gpu", metavar="sm_NN", help="run the code that is generated for this GPU on the one here")
    parser.addoption("--releasing", action="store_true", help="require every public function in signatures.txt")
    parser.addoption("--seeds", type=int, default=1, help="run each property test with this many seeds")
    sizes = 2 if torch.cuda.is_available() else 1
    parser.addoption("--sizes", type=int, default=sizes, help="call each generated example at this many sizes")


def pytest_generate_tests(metafunc):
    if "generator_seed" in metafunc.fixturenames:
        metafunc.parametrize("generator_seed", range(metafunc.config.getoption("--seeds")))
    has_two_kernels = torch.cuda.is_available() and not metafunc.config.getoption("--older-gpu")
    if "each_kernel" in metafunc.fixturenames and has_two_kernels:
        metafunc.parametrize("each_kernel", ["chosen", "portable"], indirect=True)


def pytest_terminal_summary(terminalreporter):
    properties = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", [])]
    if calls := sum(each.get("generated calls", 0) for each in properties):
        terminalreporter.write_line(f"{calls:,} generated calls matched the reference")


def pytest_configure(config):
    if name := config.getoption("--older-gpu"):
        from testkit.older_gpu import pretend_to_be

        pretend_to_be(name)
    if config.getoption("--compiler") or torch.cuda.is_available():
        os.environ.pop("TRITON_INTERPRET", None)
        return
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from testkit import interpreter, memcheck

    interpreter.mend()
    interpreter.hasten()
    memcheck.install()


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_traced(item):
    return "trace" in item.fixturenames and _parameters(item).get("compiled", True)


def _queue_large_tests(items):
    """Run no more of them at a time than memory holds."""
    memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    for index, item in enumerate(items):
        item.add_marker(pytest.mark.xdist_group(f"large{index % max(memory // LARGE_TEST_BYTES, 1)}"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    compiling = config.getoption("--compiler")
    left_out = {item for item in items if bool(item.get_closest_marker("compiler")) != compiling}
    if config.getoption("--quick"):
        left_out |= {item for item in items if _parameters(item).get("target") in TARGETS_THAT_QUICK_SKIPS}
    if config.getoption("--kernels-only"):
        left_out |= {item for item in items if _parameters(item).get("backend") == "torch" or _is_traced(item)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("allocator") and not CACHING_ALLOCATOR:
            item.add_marker(pytest.mark.skip(reason="needs torch's caching allocator"))
        if item.get_closest_marker("timed") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run it without -n"))
    _queue_large_tests([item for item in items if item.get_closest_marker("large")])


def pytest_collection_finish():
    gc.freeze()  # or each full collection, and the exit, would walk all of torch's objects


def _poisoning(allocate):
    return allocate and (lambda *arguments, **options: poison(allocate(*arguments, **options)))


@pytest.fixture(autouse=True)
def _hostile_memory(request, monkeypatch):
    """Seed the generators, and fill new results with poison so that an unwritten element shows."""
    torch.manual_seed(0)
    if not request.node.get_closest_marker("large") and not _is_traced(request.node):
        for name in ("empty", "empty_strided"):
            monkeypatch.setattr(torch, name, _poisoning(getattr(torch, name)))
        for private in runtime_modules("private"):
            monkeypatch.setattr(private, "empty_strided_cuda", _poisoning(private.empty_strided_cuda))
    yield
    if request.node.get_closest_marker("large") or request.node.get_closest_marker("gpu"):
        torch.cuda.empty_cache()


@pytest.fixture
def device(request):
    on_gpu = torch.cuda.is_available() and not request.config.getoption("--compiler")
    return torch.device("cuda", 0) if on_gpu else torch.device("cpu")


@pytest.fixture
def package(request):
    """The package whose tests these are."""
    return import_module(request.path.parent.parent.name.replace("-", "_"))


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def each_kernel(request, package, monkeypatch):
    """On a GPU, run the test again with the portable kernel in place of any that is written for Hopper."""
    if getattr(request, "param", None) != "portable":
        yield
        return
    monkeypatch.setattr(import_module(f"{package.__name__}._runtime.gpu"), "GLUON_RELEASES", [])
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def place(device):
    """`place(tensor, layout)` copies a tensor to the device between guard bands, which are checked afterwards."""
    arena = Arena(device)
    yield arena.place
    arena.check_guards()


@pytest.fixture
def trace(device):
    """`torch.compile` with no graph breaks. Inductor would need a C++ compiler on a CPU, so it runs on GPUs only."""
    torch.compiler.reset()
    torch._dynamo.trace_rules.clear_lru_cache()  # which may know `torch.empty` as an earlier test's poisoning one
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.fixture
def offline(monkeypatch):
    """`offline(target)` makes calls on CPU tensors compile for that GPU, and returns the record of them.

    With `compiling=False` Triton only tells kernels apart, which is much faster.
    """
    from testkit.offline import activate

    return lambda target="sm_90", compiling=True: activate(target, monkeypatch, compiling)
