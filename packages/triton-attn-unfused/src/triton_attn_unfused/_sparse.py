"""Attention to the slots of a cache that each query has selected."""

import torch

from . import reference
from ._checks import check_sparse_attention, check_sparse_attention_with_probs
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_PARAMETERS = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor slots, Tensor? sinks", "float? scale"

_sparse_attention: Operation[tuple[torch.Tensor, torch.Tensor]] = Operation(
    "sparse_attention",
    *_PARAMETERS,
    results=2,
    out_is_first=True,
    check=check_sparse_attention,
    plan="sparse_plan.plan_sparse_attention",
    reference=reference.sparse_attention,
)
_sparse_attention_with_probs: Operation[tuple[torch.Tensor, torch.Tensor]] = Operation(
    "sparse_attention_with_probs",
    *_PARAMETERS,
    results=2,
    check=check_sparse_attention_with_probs,
    plan="sparse_plan.plan_sparse_attention",
    reference=reference.sparse_attention_with_probs,
)


def sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output `[queries, heads, v_dim]`, and each softmax's natural log-sum-exp, float32 `[queries, heads]`.

    The rows are read where they lie. A query with nothing to attend gives zeros, and an lse of its sink or -inf.
    For inference: no gradient is recorded.

    Args:
        q: `[queries, heads, dim]` in float16, bfloat16 or float32.
        k_cache: `[slots, kv_heads, dim]` in q's dtype. Head h reads key head `h // (heads / kv_heads)`.
            Or the fp8 MLA cache, uint8 `[slots, 656]`, for a bfloat16 q of dim 576; v_dim is then 512.
        v_cache: `[slots, kv_heads, v_dim]` in q's dtype, or the fp8 MLA cache again.
            If it is `k_cache[..., :512]`, as in MLA, each row is read once.
        slots: int32 or int64 `[queries, k]`. One that is negative or past the end is padding. A repeat counts twice.
        scale: `dim ** -0.5` by default.
        sinks: `[heads]`, a logit for each head that is not scaled and joins the denominator.
        out: where to put the output.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    return _sparse_attention((q, k_cache, v_cache, slots, sinks), (scale,), backend, out)


def sparse_attention_with_probs(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `sparse_attention`'s output, and the probabilities `[queries, heads, k]` in q's dtype.

    Padding has probability zero. There is no column for the sink, so with one a row sums to less than 1.
    """
    return _sparse_attention_with_probs((q, k_cache, v_cache, slots, sinks), (scale,), backend)
