"""What every operation's kernels must satisfy, shown by compiling them without a GPU."""

import gc
import re
import weakref
from collections import Counter
from contextlib import suppress

import pytest
import torch

from testkit.examples import SIZE, core_cases, map_tensors, tensors_of
from testkit.offline import TARGETS
from testkit.runtime import count_plans, forget_plans, runtime_modules
from testkit.sass import disassemble, operands_carried_into_loops, reads_of_unset_registers, sums_that_differ_by_thread

SWEEP = [*range(1, 101), 127, 128, 129, 256, 511, 512, 513, 1000, 1024, 2047, 2048, 2049, 4096, 5000]


def _is_address(value):
    return isinstance(value, int) and value > 2**20


@pytest.mark.compiler
class CompilerRules:
    @pytest.mark.parametrize("target", core_cases(TARGETS, "sm_80", "sm_90"))
    def test_compiles_to_its_launches(self, example, target, offline):
        driver = offline(target)
        example.function(**example.make(SIZE))
        assert len(driver.launches) == example.launches
        assert_safe_products(driver)
        assert_threads_agree_on_sums(driver)
        for kernel in driver.kernels:
            assert re.fullmatch(r"[a-z0-9_]+_kernel", kernel.name)  # the sanitizer watches no others
            if kernel.metadata.target.backend == "cuda" and kernel.metadata.launch_pdl:
                # Such a kernel starts early, so it must wait before its first access to memory.
                first = re.search(r"griddepcontrol\.wait|(ld|st|atom|cp\.async)\S*\.global", kernel.asm["ptx"])
                assert first[0] == "griddepcontrol.wait"

    def test_a_sweep_of_sizes_compiles_few_kernels(self, example, offline, pytestconfig):
        driver = offline(compiling=not pytestconfig.getoption("--quick"))
        for size in SWEEP:
            example.function(**example.make(size))
        assert len(driver.launches) == len(SWEEP) * example.launches
        assert driver.kernel_count() <= example.max_kernels

    @pytest.mark.core
    def test_after_precompile_smaller_calls_need_no_kernel_and_no_plan(self, example, offline, package):
        driver, largest = offline(compiling=False), example.make(example.largest)
        package.precompile(example.function, **largest)
        assert driver.looked_up
        assert not driver.launches
        plans, driver.looked_up = count_plans(), []
        calls = [example.make(size) for size in [0, *SWEEP] if size <= example.largest]
        for arguments in calls:
            example.function(**arguments)
        assert len(driver.launches) >= (len(calls) - 1) * example.launches
        assert (count_plans(), driver.looked_up) == (plans, [])

    @pytest.mark.core
    def test_generated_code_makes_the_launches_that_triton_would(self, example, offline, place, monkeypatch):
        """With each call planned afresh, and its kernel chosen by Triton from the real arguments."""
        driver, calls = offline(compiling=False), []
        layouts = [("contiguous", size) for size in (16, 1, 33, 48, 2, 130)]
        for layout, size in [*layouts, ("misaligned", 16), ("sliced", 13), ("sliced", 16), ("stepped", 16)]:
            calls.append(example.placed(example.with_out(example.make(size)), place, layout))
        wide = map_tensors(
            example.make(16), lambda name, tensor: tensor.long() if tensor.dtype == torch.int32 else tensor
        )
        calls.append(example.with_out(wide))

        for arguments in calls:
            example.function(**arguments)
        driver.launches.clear()
        driver.looked_up.clear()
        driver.stream = 7  # a stream is never remembered
        for arguments in calls:
            example.function(**arguments)
        assert not driver.looked_up
        generated, driver.launches = driver.launches, []
        for launch in runtime_modules("launch"):
            monkeypatch.setattr(launch, "DIRECT_RELEASES", [])
        for arguments in calls:
            forget_plans()
            example.function(**arguments)
        assert len(driver.looked_up) == len(calls) * example.launches
        given = {tensor.data_ptr() for arguments in calls for tensor in tensors_of(arguments).values()}
        for launch in generated + driver.launches:  # results and scratch have new addresses
            launch.arguments = ["new" if _is_address(each) and each not in given else each for each in launch.arguments]
        assert generated == driver.launches

    def test_a_plan_is_reused_only_for_tensors_of_its_layout(self, example, offline, place):
        driver, arguments = offline(compiling=False), example.with_out(example.make(SIZE))

        def plans_made(changed=None, change=None):
            before = count_plans()
            example.function(
                **map_tensors(arguments, lambda name, tensor: change if name == changed else place(tensor))
            )
            return count_plans() - before

        stepped = tensors_of(example.placed(arguments, place, "stepped"))
        for name, tensor in tensors_of(arguments).items():
            plans_made()
            assert plans_made() == 0
            assert plans_made(name, stepped[name]) == 1
            with suppress(TypeError):
                assert plans_made(name, place(tensor.float().long())) == 1
        assert driver.launches

    def test_remembered_launches_outlive_tritons_own_cache(self, example, offline):
        driver, arguments = offline(), example.make(SIZE)
        example.function(**arguments)
        compiled = weakref.ref(driver.looked_up.pop())
        compiled().src.fn.device_caches.clear()
        gc.collect()
        example.function(**arguments)
        assert compiled() is not None
        assert driver.kernel_count() == example.launches

    def test_remembered_launches_keep_no_tensor_alive(self, example, offline):
        offline()
        arguments = example.with_out(example.make(SIZE))
        example.function(**arguments)
        references = [weakref.ref(tensor) for tensor in tensors_of(arguments).values()]
        del arguments
        gc.collect()
        assert all(reference() is None for reference in references)


def assert_wide_copies(driver, word_loads=0, word_stores=0):
    """Every access of the last kernel moves 16 bytes, but for int64 indices and so many words, such as scales."""
    ptx, found = driver.kernels[-1].asm["ptx"], Counter()
    for kind, lanes, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx):
        if (kind, lanes, bits) != ("ld", "", "64"):
            found[kind, int(lanes or 1) * int(bits) // 8] += 1
    assert found.pop(("ld", 16), 0)
    assert found.pop(("st", 16), 0)
    narrow = found - Counter({("ld", 4): word_loads, ("st", 4): word_stores})
    assert not narrow, f"accesses of fewer than 16 bytes: {narrow}"


def assert_safe_products(driver):
    for kernel in driver.kernels:
        if "wgmma" in kernel.asm.get("ptx", ""):
            lines = disassemble(kernel.asm["cubin"])
            assert any("GMMA" in line for line in lines)
            assert operands_carried_into_loops(lines) == reads_of_unset_registers(lines) == []


def assert_threads_agree_on_sums(driver):
    """It reads only Hopper's code. CONTRIBUTING.md says how to mend a kernel that fails this."""
    for kernel in driver.kernels:
        if kernel.metadata.target.arch == 90 and "shfl.sync.bfly" in kernel.asm["ptx"]:
            assert sums_that_differ_by_thread(disassemble(kernel.asm["cubin"])) == [], kernel.name


def assert_barriers_keep_their_memory(kernel):
    """Only a buffer that the specialised warps take is kept apart from all others until the kernel ends."""
    ir = kernel.asm["ttgir"]
    taken = re.findall(r"%\w+", " ".join(re.findall(r"ttg\.warp_specialize\((.*?)\)", ir)))
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc .*x1xi64", ir)
    assert bool(barriers) == ("init_barrier" in ir)
    assert set(barriers) <= set(taken)


def assert_hoppers_own(kernel):
    """It is the Gluon kernel wherever Triton has Gluon, and then it does not wait for each wgmma in turn."""
    has_gluon = runtime_modules("gpu")[0].TRITON_RELEASE >= (3, 6)
    assert kernel.name.startswith("hopper_") == has_gluon
    if has_gluon:
        sass = "\n".join(disassemble(kernel.asm["cubin"]))
        assert 0 < sass.count("WARPGROUP.DEPBAR") <= sass.count("GMMA") / 4
        assert_barriers_keep_their_memory(kernel)
