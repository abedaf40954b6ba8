"""The gradients of attention, recomputed through the stage kernels for a chunk of queries at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from . import _formulas
from ._checks import OPTION_SETTINGS, OPTION_TENSORS, check_logits, scale_or_default
from ._runtime.backend import Backend
from ._runtime.checks import Result
from ._runtime.operation import Operation
from ._runtime.operators import NAMESPACE
from ._stages import scores, softmax_gradient, sum_over_keys, sum_over_queries

CHUNK_ELEMENTS = 2**27  # of each of the three float32 matrices that a chunk holds at once
MIN_CHUNK_QUERIES = 256  # with fewer, adding to the gradients of k and v would be most of the work
_STEP = 16  # chunks start and end at multiples of this, where the kernels are fastest

_probabilities: Operation[torch.Tensor] = Operation(
    "_probabilities",
    f"Tensor q, Tensor k, {OPTION_TENSORS}",
    f"{OPTION_SETTINGS}, SymInt offset",
    results=1,
    check=lambda offset, **arguments: [Result(check_logits(**arguments), torch.float32)],
    plan="attention_plan.plan_probabilities",
    reference=_formulas.probabilities,
)


def _chunks(q: torch.Tensor, k_len: int, causal: bool, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Slices of the queries, each with the keys that they can see."""
    batch, q_len, heads, _ = q.shape
    step = max(CHUNK_ELEMENTS // max(batch * heads * k_len, 1) // _STEP * _STEP, MIN_CHUNK_QUERIES)
    for first in range(0, q_len, step):
        position = first + k_len - q_len
        start = 0 if window is None else max(position - window + 1, 0) // _STEP * _STEP
        end = min((position + step + _STEP - 1) // _STEP * _STEP, k_len) if causal else k_len
        if start < end:
            yield slice(first, first + step), slice(start, end)


def _part(matrix: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """A chunk's view of a tensor that broadcasts to `[batch, heads, q_len, k_len]`."""
    matrix = matrix[(None,) * (4 - matrix.ndim)]
    return matrix[:, :, queries if matrix.shape[2] > 1 else slice(None), keys if matrix.shape[3] > 1 else slice(None)]


def _allocate(inputs: tuple[Any, ...], wanted: list[bool], dtype: torch.dtype | None = None) -> list[torch.Tensor]:
    """A gradient of zeros for each of q, k, v and the mask, with no elements if it is not wanted."""
    pairs = zip(inputs, wanted, strict=True)
    return [each.new_zeros(each.shape, dtype=dtype) if needed else inputs[0].new_zeros(0) for each, needed in pairs]


def _gradients(
    incoming: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    alibi: torch.Tensor | None,
    sinks: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    of_probs: bool,
    wanted: list[bool],
    backend: Backend,
) -> list[torch.Tensor]:
    """Those of q, k, v and the mask, from the gradient of the output or, with `of_probs`, of the probabilities."""
    inputs: tuple[Any, ...] = q, k, v, mask
    q_grad, k_grad, v_grad, mask_grad = totals = _allocate(inputs, wanted, torch.float32)
    (for_q, for_k, for_v, for_mask), scale = wanted, scale_or_default(scale, q.shape[3])
    _, k_len, kv_heads, _ = k.shape

    def add_chunk(queries: slice, keys: slice) -> None:
        q_part, k_part, offset = q[:, queries], k[:, keys], queries.start - keys.start + k_len - q.shape[1]
        parts = q_part, k_part, None if mask is None else _part(mask, queries, keys), alibi, sinks
        probs = _probabilities(parts, (causal, scale, window, softcap, offset), backend)
        if for_v:
            v_grad[:, keys] += sum_over_queries(probs, incoming[:, queries], kv_heads, backend)
        if not (for_q or for_k or for_mask):
            return

        if of_probs:
            grad = incoming[:, :, queries, keys]
        else:
            grad = scores(incoming[:, queries], v[:, keys], scale=1.0, backend=backend)
        grad = softmax_gradient((probs, grad), (torch.float32,), backend)
        del probs
        if for_mask:
            total = _part(mask_grad, queries, keys)
            total += grad.sum_to_size(total.shape)
        if softcap is not None:
            grad /= scores(q_part, k_part, scale=scale, backend=backend).div_(softcap).cosh_().square_()
        if for_q:
            q_grad[:, queries].add_(sum_over_keys(grad, k_part, backend), alpha=scale)
        if for_k:
            k_grad[:, keys].add_(sum_over_queries(grad, q_part, kv_heads, backend), alpha=scale)

    for chunk in _chunks(q, k_len, causal, window):
        add_chunk(*chunk)
    return [
        total.to(like.dtype) if needed else total for total, like, needed in zip(totals, inputs, wanted, strict=True)
    ]


# Traced, the loop over chunks would fix every size, so torch.compile sees one operator instead.
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define(
    f"_attention_gradients(Tensor incoming, Tensor q, Tensor k, Tensor v, {OPTION_TENSORS}, "
    f"{OPTION_SETTINGS}, bool of_probs, bool[] wanted, str backend) -> Tensor[]"
)
_library.impl("_attention_gradients", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"{NAMESPACE}::_attention_gradients", lambda *arguments: _allocate(arguments[1:5], arguments[-2]), lib=_library
)
attention_gradients = getattr(torch.ops, NAMESPACE)._attention_gradients.default
