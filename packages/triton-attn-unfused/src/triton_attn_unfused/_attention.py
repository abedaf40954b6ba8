"""The three stages as one operation."""

import torch

from . import reference
from ._checks import check_attention, refuse_gradients
from ._runtime.backend import Backend
from ._runtime.operation import Operation

_attention: Operation[torch.Tensor] = Operation(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? alibi",
    "bool causal, float? scale",
    results=1,
    check=check_attention,
    plan="attention.plan_attention",
    reference=reference.attention,
)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    alibi: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Return `softmax(logits) @ v` as `[batch, q_len, heads, v_dim]`, in memory linear in length.

    For key j and `i = query + k_len - q_len`, the logit is `scale * q . k - alibi[h] * |i - j| + mask`.
    A row with nothing to attend gives zeros.

    Args:
        q: `[batch, q_len, heads, dim]` in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]` in q's dtype. Head h reads key head `h // (heads / kv_heads)`.
        v: `[batch, k_len, kv_heads, v_dim]` in q's dtype.
        mask: broadcasts to `[batch, heads, q_len, k_len]`; boolean (True attends) or additive.
        causal: keep only `j <= i`, so the last query sees every key.
        scale: `dim ** -0.5` by default.
        alibi: `[heads]`, a slope per head.
        out: where to put the result.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    refuse_gradients(q=q, k=k, v=v, mask=mask, alibi=alibi, out=out)
    return _attention((q, k, v, mask, alibi), (causal, scale), backend, out)
