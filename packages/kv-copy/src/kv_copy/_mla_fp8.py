"""Writing and reading DeepSeek-V3.2's 656-byte MLA rows."""

import torch

from . import reference
from ._checks import check_gather_mla_fp8, check_scatter_mla_fp8
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_scatter_mla_fp8: Operation[None] = Operation(
    "scatter_mla_fp8",
    "Tensor(a!) cache, Tensor slots, Tensor latent, Tensor rope",
    "bool paged, bool ue8m0, SymInt? skip_slot",
    check=check_scatter_mla_fp8,
    plan="mla_fp8.plan_scatter_mla_fp8",
    reference=reference.scatter_mla_fp8,
)
_gather_mla_fp8: Operation[torch.Tensor] = Operation(
    "gather_mla_fp8",
    "Tensor cache, Tensor slots",
    "bool paged",
    results=1,
    check=check_gather_mla_fp8,
    plan="mla_fp8.plan_gather_mla_fp8",
    reference=reference.gather_mla_fp8,
)


def scatter_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    *,
    paged: bool = False,
    ue8m0: bool = False,
    skip_slot: int | None = None,
    backend: Backend = "auto",
) -> None:
    """Quantise each token into its slot's 656 bytes, in one launch. For inference: no gradient is recorded.

    Bytes 0 to 511 are the latent in e4m3, 512 to 527 a float32 scale for each 128 of those, and 528 to 655 the rope
    values in bfloat16. A group's scale is `max(amax, 1e-4) / 448`, and its values are `x / scale`.

    Args:
        cache: uint8 or `float8_e4m3fn`, `[slots, 656]`, or `[pages, page_size, 656]` if `paged`. Its rows are
            contiguous and 4-byte aligned, and may be `[1, 656]`.
        slots: int32 or int64 `[tokens]`. A slot that is negative or past the end is skipped.
        latent: `[tokens, 512]` or `[tokens, 1, 512]` in float16, bfloat16 or float32. Further rows are ignored.
        rope: likewise, 64 wide.
        paged: whether the cache's first two dimensions together count the slots.
        ue8m0: round each scale up to a power of two.
        skip_slot: one more slot that is never written.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    _scatter_mla_fp8((cache, slots, latent, rope), (paged, ue8m0, skip_slot), backend)


def gather_mla_fp8(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the rows that `scatter_mla_fp8` wrote as bfloat16 `[*slots.shape, 576]`: the latent, then the rope.

    A slot that is negative or past the end gives zeros. For inference: no gradient is recorded.
    """
    return _gather_mla_fp8((cache, slots), (paged,), backend, out)
