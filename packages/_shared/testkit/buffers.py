"""Tensors with awkward strides inside poisoned buffers, and bit-exact comparison."""

import math
import os
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

POISON = 0x7F  # NaN or near the largest value in every float type, and a huge index in every integer type
# Without its cache, torch gives each tensor an allocation of its own, whose very edge a sanitizer then watches.
CACHING_ALLOCATOR = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1"
GUARD_BYTES = 1024 if CACHING_ALLOCATOR else 0


class Layout(NamedTuple):
    order: tuple[int, ...] = (5, 4, 3, 2, 1, 0)  # the axes from the innermost out; those a tensor lacks are passed over
    gap: int = 0  # unused entries at the end of each axis
    step: int = 1  # of the innermost axis
    shift: int = 0  # elements past an aligned start

    def strides(self, shape):
        strides, step = [0] * len(shape), self.step
        for axis in (axis for axis in self.order if axis < len(shape)):
            strides[axis] = step
            step *= max(shape[axis], 1) + self.gap
        return strides


LAYOUTS = {
    "contiguous": Layout(),
    "misaligned": Layout(shift=1),
    "sliced": Layout(gap=3),
    "stepped": Layout(gap=3, step=2),
    "transposed": Layout(order=tuple(range(6))),
}


def poison(tensor):
    if type(tensor) is torch.Tensor and not tensor.is_meta and not torch.compiler.is_compiling():
        tensor.untyped_storage().fill_(POISON)
    return tensor


def random_bits(shape, dtype):
    """Every bit pattern, NaN payloads included."""
    data = torch.randint(2 if dtype == torch.bool else 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return data.view(dtype).view(shape) if data.numel() else torch.zeros(shape, dtype=dtype)


def as_bytes(tensor):
    flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8) if flat.numel() else torch.zeros(0, dtype=torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    differing = (as_bytes(actual) != as_bytes(expected)).nonzero()
    assert len(differing) == 0, f"{len(differing)} bytes differ, the first at {differing[0].item()}"


def _extent(shape, strides):
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


class Arena:
    def __init__(self, device):
        self.device = device
        self.placed = []

    def place(self, tensor, layout="contiguous", *, contiguous_rows=False):
        """With `contiguous_rows`, rows of bytes stay contiguous and 4-byte aligned, whatever the layout."""
        layout = LAYOUTS[layout] if isinstance(layout, str) else layout
        strides, shift = layout.strides(tensor.shape), layout.shift
        if contiguous_rows:
            strides, shift = Layout().strides(tensor.shape), 4 * shift
            strides[0] = strides[0] * layout.step + 4 * layout.gap
        guard = GUARD_BYTES // tensor.element_size()
        buffer = poison(tensor.new_empty(_extent(tensor.shape, strides) + shift + 2 * guard, device=self.device))
        view = buffer.as_strided(tensor.shape, strides, guard + shift)
        self.placed.append((buffer, view))
        return view.copy_(tensor)

    def check_guards(self):
        for buffer, view in self.placed:
            outside = torch.ones(len(buffer), dtype=torch.bool)
            outside.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(False)
            contents = buffer.view(torch.uint8).cpu().view(len(buffer), -1)
            assert (contents[outside] == POISON).all(), "written outside a tensor"


def spread_past_int32(tensor, axis, device):
    """A copy whose later entries along `axis` lie past element 2^31, though every stride fits in 32 bits.

    On a CPU only the memory pages that are used are ever touched.
    """
    size = tensor.shape[axis]
    assert size >= 3
    strides = Layout().strides(tensor.shape[:axis] + tensor.shape[axis + 1 :])
    strides.insert(axis, 16 * math.ceil(2**27 / max(size * 3 // 4, 2) + 1))
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def with_peak_memory(call):
    """Its result, and the most bytes of GPU memory that it asked for. Whole blocks would depend on earlier tests."""
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_stats()["requested_bytes.all.current"], call()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


class Footprint(TorchDispatchMode):
    """Counts the elements of the tensors that PyTorch's operators make, as a measure of memory and time."""

    largest = total = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not any(each.alias_info for each in operator._schema.returns):
            self.largest, self.total = max(self.largest, result.numel()), self.total + result.numel()
        return result
