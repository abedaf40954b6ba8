# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""The private parts of torch that every call uses, each with a slower stand-in. CONTRIBUTING.md lists them."""

from types import SimpleNamespace
from typing import Any

import torch


def _find(path: str, stand_in: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return stand_in if found is None else found


class _Probe(torch.autograd.Function):
    """It has no `setup_context`, so `torch.func` refuses it."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_for_transforms() -> bool:
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


TensorGuards = _find("_C._dynamo.guards.TensorGuards")  # without it, layouts are compared in Python
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")  # without it, `torch.empty_strided` allocates
current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
increment_versions = _find("_C._increment_version", torch.autograd.graph.increment_version)
count_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)  # which sends every call through its operator
transforms_are_active = _find("_C._are_functorch_transforms_active", _probe_for_transforms)
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
# Its `_current_level` is negative outside `dual_level`. The stand-in has every call look for tangents.
forward_ad: Any = torch.autograd.forward_ad
if not hasattr(forward_ad, "_current_level"):
    forward_ad = SimpleNamespace(_current_level=0)
