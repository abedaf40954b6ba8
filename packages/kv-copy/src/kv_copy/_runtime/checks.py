# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Argument checks. They read metadata only, so none waits for the device."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch

INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INT32_MAX = 2**31 - 1


class Result(NamedTuple):
    """What an operation returns, and so what its `out=` must be."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # of a new result; contiguous by default

    def allocate(self, device: torch.device) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def _listed(items: Sequence[object]) -> str:
    return "[" + ", ".join(map(str, items)) + "]"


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
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or quantized one")
    if dtypes is not None:
        check_dtype(name, tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")
    if shapes and not any(_has_shape(tensor, shape) for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(_listed, shapes))}, got {_listed(tensor.shape)}")
    if not torch.compiler.is_dynamo_compiling() and (tensor.is_conj() or tensor.is_neg()):  # neither can be traced
        raise ValueError(f"{name} must hold its values in memory, got a lazily conjugated or negated view")


def _has_shape(tensor: torch.Tensor, shape: Sequence[int | str]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(isinstance(wanted, str) or size == wanted for size, wanted in zip(tensor.shape, shape, strict=True))


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Require that each dimension steps over all the finer ones, which every slice and transpose does."""
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1):
        if stride <= reach:
            raise ValueError(
                f"{name} is written to and must not overlap itself, "
                f"got shape {_listed(tensor.shape)} with strides {_listed(tensor.stride())}"
            )
        reach += stride * (size - 1)


def check_word_aligned(name: str, tensor: torch.Tensor) -> None:
    # A traced tensor has no address; the call checks again when it runs.
    if tensor.untyped_storage().device.type != "meta" and tensor.data_ptr() % 4:
        raise ValueError(f"{name} must start on a 4-byte boundary, got one {tensor.data_ptr() % 4} past it")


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


def check_int(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    # Comparing a traced size would tie the compiled graph to it. The call checks again when it runs.
    if isinstance(value, Integral) and not low <= int(value) <= high:
        bound = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {bound}, got {value}")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r} of {type(value)}")


def check_slots_to_write(
    slots: torch.Tensor, skip_slot: int | None, device: torch.device | None, count: int | str = "tokens"
) -> None:
    check_tensor("slots", slots, [count], dtypes=INDEX_DTYPES, device=device)
    if skip_slot is not None:
        check_int("skip_slot", skip_slot)


def slot_to_skip(skip_slot: int | None) -> int:
    """None becomes a slot that is padding anyway, so that one kernel serves both."""
    return -1 if skip_slot is None else skip_slot


def check_cu_seqlens(cu_seqlens: torch.Tensor, device: torch.device, table_rows: int | None = None) -> None:
    check_tensor("cu_seqlens", cu_seqlens, ["requests + 1"], dtypes=INDEX_DTYPES, device=device)
    entries = cu_seqlens.shape[0]
    if entries == 0:
        raise ValueError("cu_seqlens must have requests + 1 entries, got none")
    if table_rows is not None and entries > table_rows + 1:
        raise ValueError(
            f"cu_seqlens must have at most {table_rows + 1} entries for a page_table of {table_rows} rows, "
            f"got {entries}"
        )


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
        check_cu_seqlens(cu_seqlens, device, table_rows)
    elif queries > table_rows:
        raise ValueError(
            f"without rows or cu_seqlens, {name} must have at most page_table's {table_rows} rows, got {queries}"
        )
