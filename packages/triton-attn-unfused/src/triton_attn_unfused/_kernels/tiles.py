"""Host-side choices that the attention kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._runtime.launch import MIN_DOT, Launch, cuda_arch, power_of_two_above, shared_memory
from .._runtime.memory import Launcher

ALIGNMENT = 16
WIDEST_SWIZZLE = 64  # in 16-bit elements


class Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    registers: int | None = None  # a cap for each thread, on NVIDIA GPUs

    def compiler_options(self) -> dict[str, Any]:
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        return options if self.registers is None else options | {"maxnreg": self.registers}

    def arguments(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "KEYS": self.keys} | self.compiler_options()


def first_that_fits(tiles: Sequence[Tile], bytes_needed: Callable[[Tile], int], device: torch.device) -> Tile:
    """The first of `tiles` that the GPU has room for. The last must fit everywhere."""
    return next((tile for tile in tiles if bytes_needed(tile) <= shared_memory(device)), tiles[-1])


def swizzled_alike(tensors: Sequence[torch.Tensor], blocks: Sequence[int]) -> bool:
    """Whether tiles of these tensors' vectors, this many elements wide, all lie in shared memory in the same pattern.

    A kernel with two kinds of product may use Hopper's 64-row instructions only then. Where two patterns take turns at
    one address, the assembler of Triton 3.4 to 3.7 can leave a descriptor unset: results are wrong, or the GPU faults.
    """
    patterns = {min(block, WIDEST_SWIZZLE) for block in blocks}
    if tensors[0].dtype == torch.float32 and min(patterns) < WIDEST_SWIZZLE // 2:  # tf32 values lie along their keys
        return False
    return len(patterns) == 1 and all(tensor.stride(-1) == 1 for tensor in tensors)


def dim_block(dim: int, limit: int) -> int:
    return min(max(power_of_two_above(dim), MIN_DOT), limit)


def group_size(heads: int, kv_heads: int) -> int:
    return heads // kv_heads if kv_heads else 0


def row_alignment(*starts: int) -> int:
    return ALIGNMENT if all(start % ALIGNMENT == 0 for start in starts) else 1


def key_run(tile: Tile, q: torch.Tensor, alignment: int, wanted: int) -> int:
    """The RUN of matrices.py. It pays where rows are aligned, and each warp holds whole rows of a 16-bit product."""
    return wanted if alignment > 1 and q.element_size() == 2 and tile.rows >= MIN_DOT * tile.num_warps else 2


def matrix_arguments(shape: Sequence[int], **matrices: torch.Tensor | None) -> dict[str, Any]:
    """The strides of tensors that broadcast to `[batch, heads, q_len, k_len]`, and their common `ALIGN`.

    These strides change with the lengths. Triton would compile a kernel for each way in which they are or are
    not multiples of 16, so they go unspecialised, and `ALIGN` says whether all of them are.
    """
    arguments: dict[str, Any] = {}
    row_starts = [shape[3]]
    for name, matrix in matrices.items():
        strides = (0, 0, 0, 0) if matrix is None else matrix.expand(tuple(shape)).stride()
        outer = [stride if size > 1 else 0 for stride, size in zip(strides[:3], shape, strict=False)]
        arguments |= dict(zip(matrix_strides(name), outer, strict=True))
        arguments[f"{name}_key_stride"] = strides[3] if shape[3] > 1 or matrix is None else 1
        row_starts += outer
    arguments["ALIGN"] = row_alignment(*row_starts)
    return arguments


def matrix_strides(*names: str) -> list[str]:
    """The kernel parameters that `matrix_arguments` leaves unspecialised."""
    return [f"{name}_{axis}_stride" for name in names for axis in ("batch", "head", "query")]


def exact_precision(device: torch.device) -> str:
    """How the dense kernels multiply float32 in full. Hopper's tensor cores do it in parts, faster and more exactly."""
    if cuda_arch(device) != 90:
        return "ieee"
    from triton.backends.nvidia.compiler import CUDAOptions

    return "bf16x6" if "bf16x6" in CUDAOptions.allowed_dot_input_precisions else "tf32x3"


def follow_matmul_precision(dtype: torch.dtype, in_full: str, make_launch: Callable[[str], Launch]) -> Launcher:
    """A launch whose float32 products follow torch's setting at the time of each call."""
    if dtype != torch.float32:
        return make_launch("tf32")
    exact, fast = make_launch(in_full), make_launch("tf32")
    # Unlike `get_float32_matmul_precision`, this reflects that setting and also its successor from torch 2.9.
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return lambda *tensors: (fast if matmul.fp32_precision == "tf32" else exact)(*tensors)
    return lambda *tensors: (fast if matmul.allow_tf32 else exact)(*tensors)
