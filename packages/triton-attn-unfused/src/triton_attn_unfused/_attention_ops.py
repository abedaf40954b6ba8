"""The operations behind `attention` and `attention_with_probs`. `dropout` and `seeds` are both None, or neither is."""

from typing import Any

import torch

from ._checks import Mask, Sequences, check_logits, check_sizes
from ._dropout import Seeds
from ._runtime.autograd import USE_REFERENCE
from ._runtime.checks import check_bool, check_call, check_float, check_tensor, is_traced
from ._runtime.operation import operation
from ._runtime.parameters import Batched
from ._runtime.plan import Result


def check_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> Result:
    """Return the output. The options are those of the logits, then `batch_invariant`."""
    batch, heads, q_len, k_len = check_logits(q, k, *options[:-1])
    check_bool("batch_invariant", options[-1])
    check_tensor("v", v, [batch, k_len, k.shape[2], "v_dim"], dtypes=[q.dtype], device=q.device)
    check_sizes("v", [], v.shape[3])
    return Result("out", (batch, q_len, heads, v.shape[3]), q.dtype)


def with_dropout(inputs: tuple[Any, ...], dropout: float, out: torch.Tensor | None = None) -> tuple[Any, ...]:
    """A call's inputs up to `batch_invariant`, then its `dropout` and `seeds`."""
    if type(dropout) is not float or dropout != 0:  # which spares a decode step the check
        check_float("dropout", dropout, 0, 1)
        if is_traced(dropout) or dropout:
            # Checked first, so that bad arguments leave the generator alone.
            batch, q_len, heads, _ = check_call(attention_op.declaration, [*inputs, None, None], out)[0].shape
            return *inputs, dropout, torch.randint(2**32, (batch, heads, q_len), device=inputs[0].device)
    return *inputs, None, None


@operation(for_gradient=USE_REFERENCE)
def attention_op(
    q: Sequences, k: Sequences, v: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    dropout: float | None, seeds: Seeds,
) -> Result:  # fmt: skip
    return check_attention(q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant)


@operation(outs=0, for_gradient=USE_REFERENCE)
def attention_with_probs_op(
    q: Sequences, k: Sequences, v: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    dropout: float | None, seeds: Seeds,
) -> tuple[Result, Result]:  # fmt: skip
    out = check_attention(q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant)
    return out, Result("probs", (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), q.dtype)


# Only the Triton back end has the next two. Its `stats` are each row's maximum and normaliser.


@operation(outs=0, for_gradient=USE_REFERENCE)
def attention_with_stats_op(
    q: Sequences, k: Sequences, v: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    dropout: float | None, seeds: Seeds,
) -> tuple[Result, Result]:  # fmt: skip
    out = check_attention(q, k, v, mask, causal, scale, window, alibi, softcap, sinks, batch_invariant)
    return out, Result("stats", (2 * q.shape[0] * q.shape[1] * q.shape[2],), torch.float32)


@operation(outs=0, for_gradient=USE_REFERENCE)
def fused_gradients_op(
    out_grad: Sequences, output: Sequences, stats: Batched,
    q: Sequences, k: Sequences, v: Sequences, mask: Mask, causal: bool, scale: float | None, window: int | None,
    alibi: torch.Tensor | None, softcap: float | None, sinks: torch.Tensor | None, batch_invariant: bool,
    dropout: float | None, seeds: Seeds,
) -> tuple[Result, Result, Result, Result]:  # fmt: skip
    """Those of q, k and v, and each query's term of its sink's."""
    return (
        Result("q_grad", tuple(q.shape), q.dtype),
        Result("k_grad", tuple(k.shape), q.dtype),
        Result("v_grad", tuple(v.shape), q.dtype),
        Result("sink_terms", (0,) if sinks is None else (q.shape[0], q.shape[2], q.shape[1]), torch.float32),
    )
