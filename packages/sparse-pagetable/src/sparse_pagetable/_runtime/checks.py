# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Argument checks. They read metadata only, so none waits for the device.

Each runs on a call's own tensors, and again on symbolic ones, which makes it a condition of the plan.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from numbers import Integral, Real
from operator import and_, eq
from typing import Any

import torch

from . import private
from .layout import SymbolicTensor, is_lazy
from .parameters import Declaration, as_tuple, builtin
from .plan import Result
from .sizes import Size, current_value

INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INT32_MAX = 2**31 - 1
MAX_ROW_ELEMENTS = 2**30  # columns are 32-bit in the kernels, and two of them may be added
TINY_FLOAT32, MAX_FLOAT32 = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
# A view of freed storage has its offset for an address. Storage is looked at only below this, since that is slow.
_LOW_ADDRESSES = 2**32


def _listed(items: Sequence[object]) -> str:
    return "[" + ", ".join(map(str, items)) + "]"


def is_traced_numpy_scalar(value: Any) -> bool:
    """Dynamo makes an array of a NumPy scalar, and knows its value only when the graph runs."""
    return torch.compiler.is_dynamo_compiling() and type(value).__name__ == "ndarray" and value.ndim == 0


def traced_int(value: Any) -> Any:
    """An optional int as an operator takes it."""
    return int(value) if is_traced_numpy_scalar(value) else value


def is_traced(number: object) -> bool:
    """Whether torch.compile is tracing this number.

    Checks skip it until the call runs, since a comparison would specialise the graph on its value.
    """
    return isinstance(number, torch.SymInt) or is_traced_numpy_scalar(number)


def check_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype!r}")


def check_tensor(
    name: str,
    tensor: object,
    *shapes: Sequence[int | str],
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """Require a dense tensor that has one of `shapes`, in which a word stands for any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    symbolic = isinstance(tensor, SymbolicTensor)  # its layout stands for dense tensors only
    if not symbolic and (tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized):
        raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or quantized one")
    if dtypes is not None:
        check_dtype(name, tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")
    if shapes and not any(_has_shape(tensor, shape) for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(_listed, shapes))}, got {_listed(tensor.shape)}")
    if not symbolic and not torch.compiler.is_dynamo_compiling() and is_lazy(tensor):  # dynamo cannot ask that
        raise ValueError(f"{name} must hold its values in memory, got a lazily conjugated or negated view")


def _has_shape(tensor: torch.Tensor, shape: Sequence[int | str]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(
        isinstance(wanted, str) or is_traced(wanted) or size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )


def check_writable(name: str, tensor: torch.Tensor, shape: Sequence[int] | None = None) -> None:
    """Require that each dimension steps over all the finer ones, which every slice and transpose does.

    With `shape`, this holds for a view of that shape with the same strides.
    """
    # Dynamo cannot sort dynamic strides. An operator checks again when it runs.
    if torch.compiler.is_dynamo_compiling() or (not isinstance(tensor, SymbolicTensor) and tensor.is_contiguous()):
        return
    reach, in_order, empty = 0, True, False
    axes = zip(tensor.stride(), shape or tensor.shape, strict=True)
    for stride, size in sorted(axes, key=lambda axis: current_value(axis[0])):
        in_order, empty = in_order & ((stride > reach) | (size <= 1)), empty | (size == 0)
        reach += stride * (size - 1)
    if not (in_order | empty):
        raise ValueError(
            f"{name} is written to and must not overlap itself, "
            f"got shape {_listed(tensor.shape)} with strides {_listed(tensor.stride())}"
        )


def check_word_aligned(name: str, tensor: torch.Tensor) -> None:
    # A fake tensor has no address, nor has one under `torch.func`. The call checks again when it runs.
    if not isinstance(tensor, SymbolicTensor) and (
        private.transforms_are_active() or tensor.untyped_storage().device.type == "meta"
    ):
        return
    if tensor.data_ptr() % 4:
        past = current_value(tensor.data_ptr()) % 4
        raise ValueError(f"{name} must start on a 4-byte boundary, got one {past} past it")


def _is_empty(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, SymbolicTensor):  # generated code calls `numel()` only if the address test fails
        return Size(f"{tensor.ref.name}.numel()", current_value(tensor.numel())) == 0
    return tensor.numel() == 0


def _has_memory(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, SymbolicTensor):
        storage_bytes = Size(f"{tensor.ref.name}.untyped_storage().nbytes()", tensor.ref.storage_bytes)
        return (tensor.data_ptr() > _LOW_ADDRESSES) | _is_empty(tensor) | (storage_bytes > 0)
    return _is_empty(tensor) or tensor.untyped_storage().nbytes() > 0


def check_addresses(inputs: Mapping[str, Any], outs: Sequence[torch.Tensor | None], in_place: str | None) -> None:
    """Refuse freed storage, and the overlap that a caller is likely to try. The input `in_place` may be `out`."""
    named = [(name, each) for name, given in inputs.items() for each in as_tuple(given)]
    named = [(name, each) for name, each in named + [("out", out) for out in outs] if isinstance(each, torch.Tensor)]
    for i, (name, tensor) in enumerate(named):
        if not _has_memory(tensor):
            raise ValueError(f"{name} must have memory, got a tensor whose storage is empty")
        for other_name, other in named[:i] if name == "out" else ():
            allowed = (tensor.data_ptr() != other.data_ptr()) | _is_empty(tensor) | _is_empty(other)
            if other_name == in_place and other.dtype == tensor.dtype:
                allowed |= reduce(and_, map(eq, tensor.stride(), other.stride()))
            if not allowed:
                other_name = "the other out" if other_name == "out" else other_name
                raise ValueError(f"out must not overlap {other_name}, got two that start at one address")


def check_out(out: Any, results: Sequence[Result], device: torch.device) -> None:
    """Check `out=` against the results. In a pair, None stands for a result that is not wanted."""
    if out is None:
        return
    if len(results) == 1:
        named = [("out", out, results[0])]
    elif isinstance(out, tuple | list) and len(out) == len(results):
        named = [(f"out[{i}]", part, results[i]) for i, part in enumerate(out) if part is not None]
    else:
        got = f"{len(out)} items" if isinstance(out, tuple | list) else type(out).__name__
        raise TypeError(f"out must be a tuple of {len(results)} tensors, got {got}")
    for name, tensor, result in named:
        check_tensor(name, tensor, result.shape, dtypes=[result.dtype], device=device)
        check_writable(name, tensor)


def check_call(declaration: Declaration, inputs: Sequence[Any], out: Any) -> tuple[Result, ...]:
    results = as_tuple(declaration.check(*inputs))
    check_out(out, results[: declaration.outs], inputs[0].device)
    return results


def check_int(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> None:
    if is_traced(value):
        return
    if isinstance(value, bool) or not isinstance(current_value(value), Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not low <= builtin(value) <= high:
        bound = f"at least {low}" if builtin(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {bound}, got {value}")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r} of {type(value)}")


def check_float(name: str, value: Any, low: float = -MAX_FLOAT32, high: float = MAX_FLOAT32) -> None:
    """None passes."""
    if value is None or is_traced(value):
        return
    if isinstance(value, bool) or not isinstance(current_value(value), Real):
        raise TypeError(f"{name} must be a float, an int or None, got {type(value).__name__}")
    if not low <= value <= high:
        wanted = "finite in float32" if high == -low == MAX_FLOAT32 else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {wanted}, got {value}")


def slot_axes(paged: bool) -> list[int | str]:
    check_bool("paged", paged)
    return ["pages", "page_size"] if paged else ["slots"]


def check_same_slots(name: str, cache: torch.Tensor, first_name: str, first: torch.Tensor, paged: bool) -> None:
    slots, wanted = list(cache.shape[: 1 + paged]), list(first.shape[: 1 + paged])
    if slots != wanted:
        raise ValueError(f"{name} must have {first_name}'s slots, {wanted}, got {slots}")


def check_slots_to_write(slots: torch.Tensor, skip_slot: int | None, device: torch.device | None) -> None:
    check_tensor("slots", slots, ["tokens"], dtypes=INDEX_DTYPES, device=device)
    if skip_slot is not None:
        check_int("skip_slot", skip_slot)


def slot_to_skip(skip_slot: int | None) -> int:
    """None becomes a slot that is padding anyway, so that one kernel serves both."""
    return -1 if skip_slot is None else skip_slot


def check_cu_seqlens(
    name: str, cu_seqlens: torch.Tensor, device: torch.device, table_rows: int | None = None, unit: str = "requests"
) -> None:
    check_tensor(name, cu_seqlens, [f"{unit} + 1"], dtypes=INDEX_DTYPES, device=device)
    entries = cu_seqlens.shape[0]
    if entries == 0:
        raise ValueError(f"{name} must have {unit} + 1 entries, got none")
    if table_rows is not None and entries > table_rows + 1:
        raise ValueError(
            f"{name} must have at most {table_rows + 1} entries for a table of {table_rows} rows, got {entries}"
        )


def check_page_table(page_table: torch.Tensor, device: torch.device | None = None) -> None:
    check_tensor("page_table", page_table, ["requests", "pages"], dtypes=INDEX_DTYPES, device=device)


def check_table_rows(
    name: str, queries: int, page_table: torch.Tensor, cu_seqlens: torch.Tensor | None, rows: torch.Tensor | None
) -> None:
    """Check how the queries, which are the rows of the argument `name`, find their rows of a 2-D page table."""
    device, table_rows = page_table.device, page_table.shape[0]
    if rows is not None and cu_seqlens is not None:
        raise ValueError("pass either rows or cu_seqlens, got both")
    if rows is not None:
        check_tensor("rows", rows, [queries], dtypes=INDEX_DTYPES, device=device)
    elif cu_seqlens is not None:
        check_cu_seqlens("cu_seqlens", cu_seqlens, device, table_rows)
    elif queries > table_rows:
        raise ValueError(
            f"without rows or cu_seqlens, {name} must have at most page_table's {table_rows} rows, got {queries}"
        )
