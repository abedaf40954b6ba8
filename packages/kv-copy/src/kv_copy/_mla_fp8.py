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
    """Quantise each token's MLA row to fp8 or fp4, and write it with its scales to its slot.

    A row's values are `latent` and `rope` side by side: 576 in `"v32"`, and 512 in every other format. They are
    quantised in groups, except that `"v32"` and `"v4"` keep the last 64 in bfloat16. "MLA row formats" in the README
    gives each format's bytes and group size.

    A value is stored as a code: the value divided by its group's scale, and rounded to nearest even. The scale comes
    from `amax`, the group's largest magnitude:

    | codes | scale |
    | --- | --- |
    | e4m3 | `max(amax, 1e-4) / 448`; or, with `min_scale`, `max(amax / 448, min_scale)` |
    | e2m1 | `amax / 6`, clamped between 2^-9 (or a larger `min_scale`) and 448, and rounded to e4m3 |

    Formats with e8m0 scales round each scale up to a power of two, and store its exponent plus 127. With e4m3 codes, a
    NaN stays NaN and does not count towards `amax`. With e2m1 codes, a NaN makes its whole group NaN.

    These options give the same bytes as an engine:

    | writer | options |
    | --- | --- |
    | vLLM's, for `"v32"` | `ue8m0=True, min_scale=1e-4` |
    | vLLM's, for `"v4"` and `"v41"` | none |
    | SGLang's reference, for `"v41_split"` | `min_scale=1e-4` |

    Args:
        cache: uint8, int8 or `float8_e4m3fn` `[slots, bytes]`, or `[pages, page_size, bytes]` if `paged`. A row may
            also be `[1, bytes]`. Each row must be contiguous and 4-byte aligned. A split format needs `paged=True` and
            contiguous pages, which may have gaps between them.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        latent: float16, bfloat16 or float32 `[tokens, latent_dim]` or `[tokens, 1, latent_dim]`. Rows beyond the number
            of slots are ignored.
        rope: `[tokens, rope_dim]` or `[tokens, 1, rope_dim]`, with the same rules as `latent`, and at most 64 wide. It
            may be None or have no columns. If `latent` is then 512 wide, `"v32"` stores zeros for the last 64 values.
        paged: whether the cache's first two dimensions together count the slots.
        format: `"v32"` (rows of 656 bytes), `"v32_no_rope"` (528), `"v41"` (528) or `"v41_fp4"` (288). Or a split
            format, whose pages end with their scales: `"v4"` (584), `"v41_split"` (528) or `"v41_fp4_split"` (288).
        ue8m0: whether to round float32 scales up to powers of two as well. FlashMLA needs this on Blackwell, where it
            rounds any other scale down. The fp4 formats refuse it.
        min_scale: a lower bound for the scales, from 2^-60 to 2^60.
        skip_slot: a reserved slot that is never written.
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
    """Read the quantised MLA rows at the given slots, and dequantise them to bfloat16.

    Args:
        cache: uint8, int8 or `float8_e4m3fn` `[slots, bytes]`, or `[pages, page_size, bytes]` if `paged`, as in
            `scatter_mla_fp8`.
        slots: int32 or int64, of any shape. A slot that is negative or past the end gives a row of zeros.
        paged: whether the cache's first two dimensions together count the slots.
        format: the format in which the rows were written, as in `scatter_mla_fp8`.
        out: bfloat16 `[*slots.shape, dim]`, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The rows, bfloat16 `[*slots.shape, dim]`. `dim` is 576 in `"v32"`, and 512 in every other format.
    """
    return gather_mla_fp8_op(cache, slots, paged, format, out, backend)
