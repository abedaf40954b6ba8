import pytest
import torch
import triton

import kv_copy
from testkit.offline import TARGETS


@pytest.mark.gpu
def test_kernels_are_generated_for_the_gpu_that_is_named(request, device):
    if not (name := request.config.getoption("--older-gpu")):
        pytest.skip("needs --older-gpu")
    kv_copy.gather(torch.ones(2, 4, device=device), torch.tensor([1], device=device))
    kernels = kv_copy._runtime.launch.kept_loaded
    assert kernels
    assert all(f".target {name}\n" in kernel.asm["ptx"] for kernel in kernels)
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] == TARGETS[name][1]
