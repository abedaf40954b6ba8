"""Run the code that Triton generates for an older NVIDIA GPU on the newer one at hand.

That shows the older code's results, races and rounding, but not its speed.
"""

import os
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from testkit.offline import TARGETS


def pretend_to_be(name):
    """Triton sees that GPU and its shared memory. Only the last step, assembling the PTX, is for the real one."""
    (target, shared_memory), driver = TARGETS[name], triton.runtime.driver.active
    real_arch, real_properties = driver.get_current_target().arch, driver.utils.get_device_properties
    if real_arch < target.arch or not torch.version.cuda:
        raise RuntimeError(f"code for {name} needs an NVIDIA GPU at least as new, got {real_arch}")
    assemble = CUDABackend.make_cubin
    driver.get_current_target = lambda: target
    driver.utils.get_device_properties = lambda device: real_properties(device) | {"max_shared_mem": shared_memory}
    CUDABackend.make_cubin = lambda backend, ptx, metadata, options, arch: assemble(
        backend, ptx, metadata, options, real_arch
    )
    # In the usual cache, these binaries would pass for the older GPU's own.
    os.environ["TRITON_CACHE_DIR"] = str(Path(triton.knobs.cache.home_dir, ".triton", f"{name}-on-sm_{real_arch}"))
