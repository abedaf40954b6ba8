"""Drop-in replacements for ColossalAI's two Triton self-attention functions.

They use the `"auto"` back end, and have gradients as `attention` does. A boolean mask is refused, because True means
"hidden" in ColossalAI's models and "attend" in this package. A query whose keys are all masked gives zeros.
"""

from collections.abc import Sequence

import torch

from .._attention import attention
from .._attention_ops import check_attention
from .._runtime.checks import FLOAT_DTYPES, check_bool, check_int, check_tensor
from .._runtime.compat import renaming
from .._stages import scores, softmax, weighted_sum

__all__ = ["self_attention_compute_using_triton", "self_attention_forward_without_fusion"]


def _check_additive(input_mask: torch.Tensor | None) -> None:
    # ColossalAI's models use True for "hidden" and this package for "attends", so neither meaning is safe to assume.
    if input_mask is not None:
        check_tensor("input_mask", input_mask, dtypes=FLOAT_DTYPES)


def _chain_stages(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None,
    causal: bool = False,
    scale: float | None,
    alibi: torch.Tensor | None = None,
) -> torch.Tensor:
    check_attention(q, k, v, mask, causal, None, None, alibi, None, None, False)
    return weighted_sum(softmax(scores(q, k, scale=scale), mask=mask, causal=causal, alibi=alibi, dtype=v.dtype), v)


@renaming(mask="input_mask")
def self_attention_forward_without_fusion(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, input_mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Compute attention with `scores`, `softmax` and `weighted_sum`, and flatten the heads.

    A call makes three launches, and allocates the float32 scores and the probabilities.

    Args:
        q: `[batch, q_len, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, k_len, kv_heads, dim]`, in q's dtype.
        v: `[batch, k_len, kv_heads, v_dim]`, in q's dtype.
        input_mask: an additive float mask that broadcasts to `[batch, heads, q_len, k_len]`, or None.
        scale: the factor on `q . k`, or None for `dim ** -0.5`.

    Returns:
        The output, `[batch, q_len, heads * v_dim]` in q's dtype.
    """
    _check_additive(input_mask)
    return _chain_stages(q, k, v, mask=input_mask, scale=scale).flatten(2)


@renaming(mask="input_mask")
def self_attention_compute_using_triton(
    qkv: torch.Tensor,
    input_mask: torch.Tensor | None,
    layer_past: Sequence[torch.Tensor] | None,
    alibi: torch.Tensor | None,
    scale: float | None,
    head_size: int,
    triangular: bool = False,
    use_flash: bool = False,
) -> torch.Tensor:
    """Compute self-attention from a fused QKV projection.

    ColossalAI's original ignores `layer_past` and `triangular`. Here they take effect.

    Args:
        qkv: `[batch, seq, 3 * d_model]`, in float16, bfloat16 or float32. The last axis holds Q, then K, then V.
        input_mask: an additive float mask that broadcasts to `[batch, heads, seq, past + seq]`, or None.
        layer_past: the earlier tokens' `(k, v)`, each `[batch, past, heads, head_size]` in qkv's dtype, or None. They
            are concatenated with the new keys and values, which copies them.
        alibi: `[heads]` floats, the ALiBi slope of each head, or None.
        scale: the factor on `q . k`, or None for `head_size ** -0.5`.
        head_size: the dim of one head. Under `torch.compile(fullgraph=True)` it must be a Python int.
        triangular: whether the attention is causal.
        use_flash: whether to call `attention`. Otherwise it runs the three stages, as
            `self_attention_forward_without_fusion` does.

    Returns:
        The output, `[batch, seq, d_model]` in qkv's dtype.
    """
    check_tensor("qkv", qkv, ["batch", "seq", "3 * d_model"], dtypes=FLOAT_DTYPES)
    check_int("head_size", head_size, 1)
    check_bool("triangular", triangular)
    check_bool("use_flash", use_flash)
    _check_additive(input_mask)
    heads, leftover = qkv.shape[2] // (3 * head_size), qkv.shape[2] % (3 * head_size)
    if leftover:
        raise ValueError(f"qkv must have a width divisible by 3 * head_size = {3 * head_size}, got {qkv.shape[2]}")
    q, k, v = qkv.unflatten(2, (3, heads, head_size)).unbind(2)

    if layer_past is not None:
        if not isinstance(layer_past, (tuple, list, torch.Tensor)):
            raise TypeError(f"layer_past must be None or a pair (k, v), got {type(layer_past).__name__}")
        if len(layer_past) != 2:
            raise ValueError(f"layer_past must be a pair (k, v), got {len(layer_past)} items")
        for i, past in enumerate(layer_past):
            shape: list[int | str] = [len(qkv), "past", heads, head_size]
            check_tensor(f"layer_past[{i}]", past, shape, dtypes=[qkv.dtype], device=qkv.device)
        k, v = torch.cat([layer_past[0], k], dim=1), torch.cat([layer_past[1], v], dim=1)
    attend = attention if use_flash else _chain_stages
    return attend(q, k, v, mask=input_mask, causal=triangular, scale=scale, alibi=alibi).flatten(2)
