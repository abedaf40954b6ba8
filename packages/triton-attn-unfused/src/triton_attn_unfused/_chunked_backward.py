"""The gradients of attention, recomputed through the stages for a chunk of queries at a time.

This serves the torch back end, and on both back ends the gradient of a mask or of the probabilities.
"""

from typing import Annotated, Any

import torch

from ._checks import Mask, Sequences, check_logits, scale_or_default
from ._dropout import Seeds, seeds_part, survivor_scale
from ._runtime.autograd import USE_REFERENCE
from ._runtime.operation import operation
from ._runtime.operators import Operators
from ._runtime.parameters import Declaration, Free
from ._runtime.plan import Result
from ._stages import scores, softmax_gradient_op, sum_over_keys, sum_over_queries
from ._summaries import row_stats_op
from ._torch.formulas import (
    CHUNK_STEP,
    matrix_part,
    query_chunks,
    sinks_gradient,
    through_softcap,
    without_padding,
)

CHUNK_ELEMENTS = 2**27  # of each of the three float32 matrices that a chunk holds at once
MIN_CHUNK_QUERIES = 256  # with fewer, adding to the gradients of k and v would be most of the work


@operation(outs=0, for_gradient=USE_REFERENCE)
def probabilities_op(
    q: Sequences, k: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None,
    offset: Annotated[int, Free(shrinks=False)], dropout: float | None, seeds: Seeds,
) -> Result:  # fmt: skip
    """In float32, for queries whose first is at position `offset`."""
    return Result("probs", check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks), torch.float32)


def chunked_gradients_op(
    incoming: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, causal: bool,
    scale: float | None, window: int | None, alibi: torch.Tensor | None, softcap: float | None,
    sinks: torch.Tensor | None, batch_invariant: bool, dropout: float | None, seeds: Seeds, of_probs: bool,
    for_q: bool, for_k: bool, for_v: bool, for_mask: bool, for_sinks: bool,
) -> tuple[Result, Result, Result, Result, Result]:  # fmt: skip
    """From the gradient of the output or, with `of_probs`, of the probabilities. One that is not wanted is empty."""

    def gradient(of: Any, wanted: bool) -> Result:
        return Result("grad", tuple(of.shape), of.dtype) if wanted else Result("grad", (0,), q.dtype)

    for_qkv = gradient(q, for_q), gradient(k, for_k), gradient(v, for_v)
    return *for_qkv, gradient(mask, for_mask), gradient(sinks, for_sinks)


def _gradients(call: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    incoming, *inputs, of_probs, for_q, for_k, for_v, for_mask, for_sinks, backend = call
    q, k, v, mask, causal, scale, window, alibi, softcap, sinks, _, dropout, seeds = inputs
    results = chunked_gradients_op(*call[:-1])
    totals = [q.new_zeros(each.shape, dtype=torch.float32) for each in results]
    q_grad, k_grad, v_grad, mask_grad, sinks_grad = totals
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    scale, k, v = scale_or_default(scale, dim), without_padding(k, mask), without_padding(v, mask)
    lse = row_stats_op(q, k, mask, causal, scale, window, alibi, softcap, sinks, backend)[0] if for_sinks else None

    def add_chunk(queries: slice, keys: slice) -> None:
        q_part, k_part, offset = q[:, queries], k[:, keys], queries.start - keys.start + k_len - q_len
        mask_part = None if mask is None else matrix_part(mask, queries, keys)
        logits = q_part, k_part, mask_part, causal, scale, window, alibi, softcap, sinks, offset
        probs = probabilities_op(*logits, dropout, seeds_part(seeds, queries, keys), backend)
        if for_v:
            v_grad[:, keys] += sum_over_queries(probs, incoming[:, queries], kv_heads, backend)
        if not (for_q or for_k or for_mask or for_sinks):
            return

        if of_probs:
            grad = incoming[:, :, queries, keys]
        else:
            grad = scores(incoming[:, queries], v[:, keys], scale=1.0, backend=backend)
        if dropout is not None:
            grad = torch.where(probs == 0, 0, grad.float()).mul_(survivor_scale(dropout, q.device))
            probs = probabilities_op(*logits, None, None, backend)
        if lse is not None:
            sinks_grad.add_(sinks_gradient(sinks, lse[:, :, queries], probs, grad))
        grad = softmax_gradient_op(probs, grad, torch.float32, backend)
        del probs
        if for_mask:
            total = matrix_part(mask_grad, queries, keys)
            total += grad.sum_to_size(total.shape)
        if softcap is not None:
            grad = through_softcap(grad, scores(q_part, k_part, scale=scale, backend=backend), softcap)
        if for_q:
            q_grad[:, queries].add_(sum_over_keys(grad, k_part, backend), alpha=scale)
        if for_k:
            k_grad[:, keys].add_(sum_over_queries(grad, q_part, kv_heads, backend), alpha=scale)

    step = max(CHUNK_ELEMENTS // max(batch * heads * k_len, 1) // CHUNK_STEP * CHUNK_STEP, MIN_CHUNK_QUERIES)
    for queries, keys in query_chunks(q_len, k_len, step, causal, window):
        if q_len and keys.start < keys.stop:
            add_chunk(queries, keys)
    return tuple(total.to(result.dtype) for total, result in zip(totals, results, strict=True))


# Traced, the loop over chunks would fix every size, so torch.compile sees one operator instead.
chunked_gradients = Operators(Declaration(chunked_gradients_op, outs=0), _gradients)
