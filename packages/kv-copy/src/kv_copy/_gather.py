"""Reading rows from a cache."""

import torch

from ._checks import SlotsToRead, check_cache
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_dtype, check_tensor
from ._runtime.fp8 import FP8_DTYPES
from ._runtime.operation import operation
from ._runtime.parameters import Cache
from ._runtime.plan import Result
from ._runtime.scales import Scale, check_scale, held_dtype


@operation(for_gradient="index the cache in PyTorch, as in cache[slots]")
def gather_op(
    cache: Cache,
    slots: SlotsToRead,
    paged: bool,
    scale: Scale,
    dtype: torch.dtype | None,
    cache_dtype: torch.dtype | None,
) -> Result:
    row = check_cache("cache", cache, paged)
    check_tensor("slots", slots, dtypes=INDEX_DTYPES, device=cache.device)
    held = held_dtype("cache", cache, cache_dtype)
    if scale is not None:
        check_scale("scale", scale, cache, held, row)
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    elif held in FP8_DTYPES and dtype in FLOAT_DTYPES:
        raise TypeError(f"scale must be given to read {dtype} from a cache of {held}, got None")
    elif dtype is not None:
        check_dtype("dtype", dtype, [held])
    return Result("out", (*slots.shape, *row), dtype or held)


def gather(
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    paged: bool = False,
    scale: float | torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    cache_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Read the rows of a cache at the given slots: bit for bit, or from fp8 multiplied by `scale`.

    Args:
        cache: `[slots, *row]`, or `[pages, page_size, *row]` if `paged`, in any dtype. A row is `[dim]` or
            `[heads, dim]`.
        slots: int32 or int64, of any shape. A slot that is negative or past the end gives a row of zeros.
        paged: whether the cache's first two dimensions together count the slots.
        scale: what to multiply an fp8 cache by. A positive float, or a tensor `[]`, `[1]` or `[heads]`, as in
            `scatter`.
        dtype: the result's dtype. With `scale` it is required, and is float16, bfloat16 or float32. Without `scale`
            the result has the dtype of the cache's values.
        cache_dtype: the fp8 dtype that a uint8 cache's bytes stand for.
        out: `[*slots.shape, *row]` in the result's dtype, to hold the result.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The rows, `[*slots.shape, *row]`.
    """
    return gather_op(cache, slots, paged, scale, dtype, cache_dtype, out, backend)
