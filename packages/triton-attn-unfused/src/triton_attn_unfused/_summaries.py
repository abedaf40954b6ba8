"""Sums over the probabilities, by key and by query, that never store them."""

from typing import Annotated, cast

import torch

from ._checks import Mask, Sequences, check_logits
from ._runtime.autograd import USE_REFERENCE, refuse_gradients, wants_gradient
from ._runtime.backend import Backend
from ._runtime.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from ._runtime.operation import operation
from ._runtime.parameters import Free
from ._runtime.plan import Result

RowStats = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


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
    """Return each key's probability summed over the queries, float32 `[batch, heads, k_len]`, in linear memory.

    `query_weights` `[batch, q_len]` multiplies each query's share. It may be a tokenizer's `attention_mask`, since a
    weight of 0 leaves a query out, even if it holds NaN. The other options are those of `attention`.
    It has no gradient, so with grad enabled it refuses an input that wants one.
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
) -> RowStats:
    """Return each query's log-sum-exp, entropy and largest logit, as float32 `[batch, heads, q_len]`, in linear memory.

    The log-sum-exp includes the sink. The entropy is `-sum(p * log(p))` over the keys, in nats. A query with nothing
    to attend gives its sink or -inf, then 0, then -inf. The options are those of `attention`.
    It has no gradient, so with grad enabled it refuses an input that wants one.
    """
    if wants_gradient(q, k, mask, alibi, sinks):
        refuse_gradients(q=q, k=k, mask=mask, alibi=alibi, sinks=sinks)
    return cast(RowStats, row_stats_op(q, k, mask, causal, scale, window, alibi, softcap, sinks, backend))
