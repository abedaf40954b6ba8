"""Argument groups and Triton functions that kernels of several packages use. Importing this needs Triton."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .backend import interpreting
from .checks import slot_to_skip
from .plan import Unspecialized, pointer

INTERPRETED = tl.constexpr(interpreting())
LOG2_E = tl.constexpr(1.4426950408889634)
# Data moves as integers, which is bit-exact and needs no fp8 support in the GPU.
WORD_OF_SIZE = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


class Vector(NamedTuple):
    ptr: Any
    stride: int


class Indices(NamedTuple):
    """A vector with an entry for each token or request. Engines slice these, so it may start anywhere."""

    ptr: Unspecialized
    stride: int


class Slots(NamedTuple):
    """The slots that a call writes to."""

    ptr: Unspecialized
    stride: int
    length: Unspecialized
    skipped: Unspecialized  # one more slot that is padding


class Matrix(NamedTuple):
    ptr: Any
    row_stride: int
    column_stride: int


class FreeWidthMatrix(NamedTuple):
    """A matrix whose rows get longer or shorter from call to call."""

    ptr: Any
    row_stride: Unspecialized
    column_stride: int


def vector(tensor: torch.Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tensor.stride(0))


def indices_group(tensor: torch.Tensor | None) -> Indices | None:
    return None if tensor is None else Indices(tensor, tensor.stride(0))


def slots_group(slots: torch.Tensor, skip_slot: int | None = None) -> Slots:
    return Slots(slots, slots.stride(0), slots.shape[0], slot_to_skip(skip_slot))


def matrix(tensor: torch.Tensor | None, view: Any = None) -> Matrix | None:
    """Of a tensor's first and last axes."""
    return None if tensor is None else Matrix(pointer(tensor, view), tensor.stride(0), tensor.stride(-1))


def free_width_matrix(tensor: torch.Tensor | None) -> FreeWidthMatrix | None:
    return None if tensor is None else FreeWidthMatrix(tensor, *tensor.stride())


def _interpreted_range(*bounds: int | tl.tensor, num_stages: int | None = None) -> range:
    """Up to Triton 3.6, the interpreter cannot loop to a run-time bound under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


runtime_range = _interpreted_range if interpreting() else tl.range


@triton.jit
def wait_for_earlier_kernels(OVERLAP: tl.constexpr):
    """Every kernel calls this before it touches memory. The run time supplies OVERLAP."""
    # No kernel signals that it is done early: a later one from another library may not wait as these do.
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """A multiple of ALIGN, unchanged, in a form that lets the compiler see it and widen its loads."""
    return value // ALIGN * ALIGN


@triton.jit
def rounded_to(x, dtype: tl.constexpr):
    """float32 to `dtype`, to nearest even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def load_entry(vector, index, mask=None, other=None):
    """Of any group with a `ptr` and a `stride`, at each int64 index."""
    return tl.load(vector.ptr + index * vector.stride, mask=mask, other=other)


@triton.jit
def load_slots(slots, index):
    """The slot at each int64 index, or -1 past the end."""
    return load_entry(slots, index, mask=index < slots.length, other=-1)


@triton.jit
def is_real(slot, num_slots, skip_slot=-1):
    """Which slots are not padding."""
    return (slot >= 0) & (slot < num_slots) & (slot != skip_slot)
