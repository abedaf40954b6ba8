"""The three stages of attention. What passes between them is an ordinary tensor, free to read or edit."""

import torch

from . import reference
from ._checks import check_scores, check_softmax, check_weighted_sum, refuse_gradients
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_scores: Operation[torch.Tensor] = Operation(
    "scores",
    "Tensor q, Tensor k",
    "float? scale, ScalarType dtype",
    results=1,
    check=check_scores,
    plan="scores.plan_scores",
    reference=reference.scores,
)
_softmax: Operation[torch.Tensor] = Operation(
    "softmax",
    "Tensor scores, Tensor? mask",
    "bool causal, ScalarType? dtype",
    results=1,
    check=check_softmax,
    plan="softmax.plan_softmax",
    reference=reference.softmax,
)
_weighted_sum: Operation[torch.Tensor] = Operation(
    "weighted_sum",
    "Tensor probs, Tensor v",
    "",
    results=1,
    check=check_weighted_sum,
    plan="weighted_sum.plan_weighted_sum",
    reference=reference.weighted_sum,
)


def scores(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    scale: float | None = None,
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `scale * q . k` as `[batch, heads, q_len, k_len]`, summed in float32.

    Args:
        q: `[batch, q_len, heads, dim]` in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]` in q's dtype. Head h reads key head `h // (heads / kv_heads)`.
        scale: `dim ** -0.5` by default.
        dtype: of the result. Large scores overflow float16.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    refuse_gradients(q=q, k=k)
    return _scores((q, k), (scale, dtype), backend)


def softmax(
    scores: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return the softmax over keys, computed in float32. A row with nothing to attend gives zeros.

    Args:
        scores: `[batch, heads, q_len, k_len]`.
        mask: broadcasts to the scores; boolean (True attends) or additive.
        causal: hide later keys. It aligns bottom right, so the last query sees every key.
        dtype: of the result; that of `scores` by default.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    refuse_gradients(scores=scores, mask=mask)
    return _softmax((scores, mask), (causal, dtype), backend)


def weighted_sum(probs: torch.Tensor, v: torch.Tensor, *, backend: Backend = "auto") -> torch.Tensor:
    """Return `probs @ v` as `[batch, q_len, heads, v_dim]` in v's dtype, summed in float32.

    Args:
        probs: `[batch, heads, q_len, k_len]`, in any of the three dtypes.
        v: `[batch, k_len, kv_heads, v_dim]`.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    refuse_gradients(probs=probs, v=v)
    return _weighted_sum((probs, v), (), backend)
