"""The gradients of attention, recomputed through the stage kernels for a chunk of queries at a time."""

from typing import Annotated, Any

import torch

from . import _formulas
from ._checks import Mask, Sequences, check_logits, scale_or_default
from ._formulas import CHUNK_STEP, matrix_part, query_chunks, without_padding
from ._runtime.autograd import USE_REFERENCE
from ._runtime.operation import operation
from ._runtime.operators import Operators
from ._runtime.parameters import Declaration, Free
from ._runtime.plan import Result
from ._stages import scores, softmax_gradient_op, sum_over_keys, sum_over_queries

CHUNK_ELEMENTS = 2**27  # of each of the three float32 matrices that a chunk holds at once
MIN_CHUNK_QUERIES = 256  # with fewer, adding to the gradients of k and v would be most of the work


@operation(outs=0, for_gradient=USE_REFERENCE)
def probabilities_op(
    q: Sequences,
    k: Sequences,
    mask: Mask,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    offset: Annotated[int, Free(shrinks=False)],
) -> Result:
    return Result("probs", check_logits(q, k, mask, causal, scale, window, alibi, softcap, sinks), torch.float32)


probabilities_op.reference(_formulas.probabilities)


def attention_gradients_op(
    incoming: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Mask,
    causal: bool,
    scale: float | None,
    window: int | None,
    alibi: torch.Tensor | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    of_probs: bool,
    for_q: bool,
    for_k: bool,
    for_v: bool,
    for_mask: bool,
) -> tuple[Result, Result, Result, Result]:
    """From the gradient of the output or, with `of_probs`, of the probabilities. One that is not wanted is empty."""

    def gradient(name: str, of: Any, wanted: bool) -> Result:
        return Result(name, tuple(of.shape), of.dtype) if wanted else Result(name, (0,), q.dtype)

    return gradient("q", q, for_q), gradient("k", k, for_k), gradient("v", v, for_v), gradient("mask", mask, for_mask)


def _gradients(call: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    incoming, q, k, v, mask, causal, scale, window, alibi, softcap, sinks, of_probs, *wanted, backend = call
    results, (for_q, for_k, for_v, for_mask) = attention_gradients_op(*call[:-1]), wanted
    q_grad, k_grad, v_grad, mask_grad = totals = [q.new_zeros(each.shape, dtype=torch.float32) for each in results]
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    scale, k, v = scale_or_default(scale, dim), without_padding(k, mask), without_padding(v, mask)

    def add_chunk(queries: slice, keys: slice) -> None:
        q_part, k_part, offset = q[:, queries], k[:, keys], queries.start - keys.start + k_len - q_len
        mask_part = None if mask is None else matrix_part(mask, queries, keys)
        probs = probabilities_op(
            q_part, k_part, mask_part, causal, scale, window, alibi, softcap, sinks, offset, backend
        )
        if for_v:
            v_grad[:, keys] += sum_over_queries(probs, incoming[:, queries], kv_heads, backend)
        if not (for_q or for_k or for_mask):
            return

        if of_probs:
            grad = incoming[:, :, queries, keys]
        else:
            grad = scores(incoming[:, queries], v[:, keys], scale=1.0, backend=backend)
        grad = softmax_gradient_op(probs, grad, torch.float32, backend)
        del probs
        if for_mask:
            total = matrix_part(mask_grad, queries, keys)
            total += grad.sum_to_size(total.shape)
        if softcap is not None:
            grad /= scores(q_part, k_part, scale=scale, backend=backend).div_(softcap).cosh_().square_()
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
attention_gradients = Operators(Declaration(attention_gradients_op, outs=0), _gradients)
