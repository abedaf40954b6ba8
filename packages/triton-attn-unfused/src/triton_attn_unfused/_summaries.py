"""Sums over the probabilities, by key and by query, that never store them."""

from typing import Annotated

import torch

from ._checks import Mask, Sequences, check_logits
from ._runtime.autograd import USE_REFERENCE, refuse_gradients, wants_gradient
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Free
from ._runtime.plan import Result


@operation(outs=0, for_gradient=USE_REFERENCE)
def key_mass_op(
    q: Sequences, k: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
    query_weights: Annotated[torch.Tensor | None, Free(0, 1)],
) -> Result:  # fmt: skip
    batch, heads, q_len, k_len = check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks)
    if query_weights is not None:
        dtypes = (*FLOAT_DTYPES, *INDEX_DTYPES, torch.bool)
        check_tensor("query_weights", query_weights, [batch, q_len], dtypes=dtypes, device=q.device)
    return Result("mass", (batch, heads, k_len), torch.float32)


def key_mass(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    query_weights: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Sum each key's attention probability over the queries, without storing the probabilities.

    Cache eviction methods such as H2O and SnapKV rank keys by this sum. A call makes two launches, and needs two floats
    of scratch memory for each query and head. With split-K, as described in `attention`, it makes three and needs more.

    There is no gradient. With grad enabled, an input that requires grad is refused.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype.
        mask: a boolean or float tensor that broadcasts to `[batch, heads, q_len, k_len]`, as in `attention`.
        causal: whether to hide the keys after each query, as in `attention`.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        query_weights: `[batch, q_len]`, float, int32, int64 or boolean. It multiplies each query's probabilities. A
            weight of 0 leaves a query out even if it holds NaN, so a tokenizer's `attention_mask` leaves out the
            padding queries.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        The sums, float32 `[batch, heads, k_len]`.
    """
    if wants_gradient(q, k, mask, alibi, sinks, query_weights):
        refuse_gradients(q=q, k=k, mask=mask, alibi=alibi, sinks=sinks, query_weights=query_weights)
    return key_mass_op(q, k, mask, causal, scale, window, alibi, softcap, sinks, query_weights, backend)


@operation(outs=0, for_gradient=USE_REFERENCE)
def row_stats_op(
    q: Sequences, k: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
) -> tuple[Result, Result, Result]:  # fmt: skip
    shape = check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks)[:3]
    lse, entropy, max_logit = (Result(name, shape, torch.float32) for name in ("lse", "entropy", "max_logit"))
    return lse, entropy, max_logit


def row_stats(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Compute each query's log-sum-exp, attention entropy and largest logit, without storing the probabilities.

    A call that uses split-K, as described in `attention`, makes a second launch and needs scratch memory.

    There is no gradient. With grad enabled, an input that requires grad is refused.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype.
        mask: a boolean or float tensor that broadcasts to `[batch, heads, q_len, k_len]`, as in `attention`.
        causal: whether to hide the keys after each query, as in `attention`.
        scale: the factor on `q . k`. The default is `dim ** -0.5`.
        window: the length of a sliding window, as in `attention`.
        alibi: `[heads]` float slopes, as in `attention`.
        softcap: a soft cap on the scores, as in `attention`.
        sinks: `[heads]` float logits, as in `attention`.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        lse: float32 `[batch, heads, q_len]`, the natural log-sum-exp of the logits and the sink. A query with nothing
            to attend to gets its sink, or -inf if there is none.
        entropy: float32 `[batch, heads, q_len]`, `-sum(p * log(p))` over the keys, in nats. With no keys it is 0.
        max_logit: float32 `[batch, heads, q_len]`, the largest logit of any key. With no keys it is -inf.
    """
    if wants_gradient(q, k, mask, alibi, sinks):
        refuse_gradients(q=q, k=k, mask=mask, alibi=alibi, sinks=sinks)
    lse, entropy, max_logit = row_stats_op(q, k, mask, causal, scale, window, alibi, softcap, sinks, backend)
    return lse, entropy, max_logit
