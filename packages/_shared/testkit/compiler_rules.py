"""What every operation's kernels must satisfy, shown by compiling them without a GPU."""

import gc
import re
import weakref

import pytest
import torch

from testkit.examples import SIZE, map_tensors, tensors_of
from testkit.offline import TARGETS
from testkit.runtime import forget_plans
from testkit.sass import disassemble, operands_carried_into_loops, reads_of_unset_registers


def _is_address(value):
    return isinstance(value, int) and value > 2**20


@pytest.mark.compiler
class CompilerRules:
    @pytest.mark.parametrize("target", TARGETS)
    def test_compiles_to_its_launches(self, example, target, offline):
        driver = offline(target)
        example.function(**example.make(SIZE))
        assert len(driver.launches) == example.launches
        assert_safe_products(driver)
        for kernel in driver.bound:
            assert re.fullmatch(r"[a-z0-9_]+_kernel", kernel.name)  # the sanitizer watches no others
            if kernel.metadata.target.backend == "cuda" and kernel.metadata.launch_pdl:
                # Such a kernel starts early, so it must wait before its first access to memory.
                first = re.search(r"griddepcontrol\.wait|(ld|st|atom|cp\.async)\S*\.global", kernel.asm["ptx"])
                assert first[0] == "griddepcontrol.wait"

    def test_a_sweep_of_sizes_compiles_few_kernels(self, example, offline):
        driver = offline()
        sizes = [*range(1, 101), 127, 128, 129, 256, 511, 512, 1000, 1024, 2047, 2048, 2049, 4096, 5000]
        for size in sizes:
            example.function(**example.make(size))
        assert len(driver.launches) == len(sizes) * example.launches
        assert driver.kernel_count() <= example.max_kernels

    def test_remembered_launches_are_the_ones_triton_makes(self, example, offline, place):
        driver, calls = offline(), []
        for layout, size in [("contiguous", 16), ("contiguous", 1), ("misaligned", 16), ("stepped", 16)]:
            arguments = example.with_out(example.make(size))
            calls.append(map_tensors(arguments, lambda n, t, how=layout: place(t, how, packed=n in example.packed)))
        wide = map_tensors(
            example.make(16), lambda name, tensor: tensor.long() if tensor.dtype == torch.int32 else tensor
        )
        calls.append(example.with_out(wide))

        for arguments in calls:
            example.function(**arguments)
        driver.launches.clear()
        driver.bound.clear()
        driver.stream = 7  # a stream is never remembered
        for arguments in reversed(calls):  # the newest are recognised by their shortcuts, the oldest by signature
            example.function(**arguments)
        assert not driver.bound
        remembered, driver.launches = driver.launches, []
        for arguments in reversed(calls):
            forget_plans()
            example.function(**arguments)
        assert len(driver.bound) == len(calls) * example.launches
        given = {tensor.data_ptr() for arguments in calls for tensor in tensors_of(arguments).values()}
        for launch in remembered + driver.launches:  # results and scratch have new addresses
            launch.arguments = ["new" if _is_address(each) and each not in given else each for each in launch.arguments]
        assert remembered == driver.launches

    def test_remembered_launches_outlive_tritons_own_cache(self, example, offline):
        driver, arguments = offline(), example.make(SIZE)
        example.function(**arguments)
        compiled = weakref.ref(driver.bound.pop())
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


def assert_wide_copies(driver):
    """The last kernel moves its data 16 bytes at a time."""
    ptx = driver.bound[-1].asm["ptx"].splitlines()
    for access in ("ld.global", "st.global"):
        assert any(access in line and (".v4.b32" in line or ".v2.b64" in line) for line in ptx), access


def assert_safe_products(driver):
    for kernel in driver.bound:
        if "wgmma" in kernel.asm.get("ptx", ""):
            lines = disassemble(kernel.asm["cubin"])
            assert any("GMMA" in line for line in lines)
            assert operands_carried_into_loops(lines) == reads_of_unset_registers(lines) == []
