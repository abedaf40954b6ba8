"""Writing and reading the quantised rows of an MLA cache."""

import torch

from ._checks import SlotsToRead, check_rows
from ._runtime.backend import Backend
from ._runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_bool,
    check_dtype,
    check_float,
    check_slots_to_write,
    check_tensor,
    check_writable,
)
from ._runtime.operation import operation
from ._runtime.parameters import Batched, Cache, WrittenCache
from ._runtime.plan import Result
from ._runtime.row_formats import E4M3, LATENT_DIM, ROPE_DIM, check_format, check_formatted_cache

MIN_SCALE_RANGE = 2.0**-60, 2.0**60  # within which the kernel's quotients are correctly rounded


@operation()
def scatter_mla_fp8_op(
    cache: WrittenCache,
    slots: Batched,
    latent: Batched,
    rope: Batched | None,
    paged: bool,
    format: str,
    ue8m0: bool,
    min_scale: float | None,
    skip_slot: int | None,
) -> None:
    row = check_format("format", format, paged)
    check_formatted_cache("cache", cache, row, paged)
    check_writable("cache", cache)
    check_slots_to_write(slots, skip_slot, cache.device)
    check_bool("ue8m0", ue8m0)
    if ue8m0 and row.scale == E4M3:
        raise ValueError(f"ue8m0 must be False for format={format!r}, whose scales are e4m3, got True")
    check_float("min_scale", min_scale, *MIN_SCALE_RANGE)
    for name, src in [("latent", latent)] + ([] if rope is None else [("rope", rope)]):
        check_rows(name, src, slots, ["dim"], [1, "dim"])
        check_dtype(name, src.dtype, FLOAT_DTYPES)
    widths = latent.shape[-1], 0 if rope is None else rope.shape[-1]
    if widths[1] > ROPE_DIM:  # as when the two are swapped
        raise ValueError(f"rope must be at most {ROPE_DIM} wide, got {widths[1]}")
    if sum(widths) != row.dim and widths != (LATENT_DIM, 0):
        raise ValueError(
            f"latent must have, with rope, the {row.dim} values of a row in format={format!r}, "
            f"got {widths[0]} and {widths[1]}"
        )


def scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    *,
    paged: bool = False,
    format: str = "v32",
    ue8m0: bool = False,
    min_scale: float | None = None,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Quantise each token into its slot's row, in one launch. The write records no gradient.

    Args:
        cache: uint8, int8 or `float8_e4m3fn`, `[slots, bytes]`, or `[pages, page_size, bytes]` if `paged`. Its rows
            are contiguous and 4-byte aligned, and may be `[1, bytes]`.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        latent: a row's first values, `[tokens, n]` or `[tokens, 1, n]` in float16, bfloat16 or float32. Further
            rows are ignored.
        rope: likewise, the rest of its 576 values in `"v32"`, or of its 512 in other formats. It is at most 64
            wide. It may be None or empty, for which `"v32"` stores zeros.
        paged: whether the cache's first two dimensions together count the slots.
        format: `"v32"` (656 bytes), `"v32_no_rope"` (528), `"v41"` (528) or `"v41_fp4"` (288). Or, with contiguous
            pages, a split one: `"v4"` (584), `"v41_split"` or `"v41_fp4_split"`.
        ue8m0: round each float32 scale up to a power of two.
        min_scale: an fp8 group's scale is `max(amax, 1e-4) / 448`, or given this, `max(amax / 448, min_scale)`.
            For fp4 it raises the least scale from 2^-9.
        skip_slot: one more slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    scatter_mla_fp8_op(cache, slots, latent, rope, paged, format, ue8m0, min_scale, skip_slot, backend)


@operation(for_gradient="keep the latents unquantised and index them in PyTorch")
def gather_mla_fp8_op(cache: Cache, slots: SlotsToRead, paged: bool, format: str) -> Result:
    row = check_format("format", format, paged)
    check_formatted_cache("cache", cache, row, paged)
    check_tensor("slots", slots, dtypes=INDEX_DTYPES, device=cache.device)
    return Result("out", (*slots.shape, row.dim), torch.bfloat16)


def gather_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    format: str = "v32",
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the rows that `scatter_mla_fp8` wrote, as bfloat16 `[*slots.shape, 576]` in `"v32"`, or else 512 wide.

    A slot that is negative or past the end gives zeros. It has no gradient: `backward` through a new result raises.
    """
    return gather_mla_fp8_op(cache, slots, paged, format, out, backend)
