"""The function that transformers calls in each attention layer."""

import sys
import warnings
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import Cache

from .._attention import attention_with_probs
from .._runtime.autograd import USE_REFERENCE
from .._runtime.backend import Backend
from .._stages import weighted_sum
from .hooks import probs_from_hooks
from .inputs import Inputs, dense_options, output_of
from .masks import LazyMask, mask_with_bias, options_of

USE_EAGER = 'load the model with attn_implementation="eager"'


def _refuse_what_would_be_ignored(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    """That includes whatever else a model's own eager attention takes by name, since it must change the result."""
    if arguments.get("cache") is not None and not isinstance(arguments["cache"], Cache):
        raise ValueError(f"cache must not be paged, as in continuous batching: call generate(), or {USE_EAGER}")
    if arguments.get("head_mask") is not None:
        raise ValueError("head_mask must be None, got one: scale the heads with triton_attn_unfused's intercept()")
    code = getattr(getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None), "__code__", None)
    named = () if code is None else code.co_varnames[: code.co_argcount]
    for name, given in arguments.items():
        # A sliding window is already in the mask. Chosen blocks come with no mask, so padding in them would be seen.
        if given is not None and name != "sliding_window" and (name == "block_indices" or name in named):
            raise ValueError(f"{name} must be None, got one that triton_unfused cannot honour: {USE_EAGER}")


def _refuse_second_derivative(grad: torch.Tensor) -> None:
    """The operations refuse it too, but with advice that cannot be followed from inside a model."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"triton_unfused has no gradient under create_graph=True or torch.func: {USE_EAGER}")


def _maps_are_being_recorded(module: torch.nn.Module) -> bool:
    """Several models drop `output_attentions` on the way here. transformers' recorder knows, but is private."""
    recorder = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    if recorder is None:
        return False
    # Reading it breaks the graph of a layer that is compiled alone. So does its hook, without which it records nothing.
    if torch.compiler.is_dynamo_compiling() and not recorder.compiling:
        hooks = [getattr(hook, "__name__", None) for hook in module._forward_hooks.values()]
        if "output_capturing_hook" not in hooks:
            return False
    return any("attentions" in name for name in recorder.get() or ())


def _warn_if_sequences_mix(cu_seqlens: torch.Tensor, q: torch.Tensor) -> None:
    """transformers separates packed sequences in the mask, and only under conditions that are easy to miss."""
    if len(cu_seqlens) > len(q) + 1 and cu_seqlens[-1] == len(q) * q.shape[1]:
        warnings.warn(
            "these packed sequences attend to each other, as in eager attention. A decoder keeps them apart "
            "if you pass position_ids and use_cache=False, and no attention_mask",
            stacklevel=1,
        )


def _with_sink_key(inputs: Inputs, sinks: torch.Tensor) -> Inputs:
    """A sink for each query, `[batch, heads, q_len, 1]`, is one more key whose logit is all in the mask."""
    zeros = sinks.new_zeros(()).expand(*sinks.shape[:3], inputs.k.shape[1])
    options = dense_options(inputs)
    options["mask"] = torch.cat([mask_with_bias(options["mask"], zeros), sinks], 3)
    k, v = (pad(each, (0, 0, 0, 0, 0, 1)) for each in (inputs.k, inputs.v))
    return Inputs(inputs.q, k, v, options, None, None)


def _results(inputs: Inputs, probs: torch.Tensor | None, with_probs: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    try:
        if probs is not None:
            return weighted_sum(probs, inputs.v, backend=inputs.options["backend"]), probs
        if with_probs:
            return attention_with_probs(inputs.q, inputs.k, inputs.v, **dense_options(inputs))
        return output_of(inputs), None
    except (TypeError, ValueError, RuntimeError) as error:
        if USE_REFERENCE in str(error):
            error.args = (str(error).replace(USE_REFERENCE, USE_EAGER),)
        elif not isinstance(error, RuntimeError):  # which is a failure, not a refusal
            error.args = (f"{error}. If the model cannot meet that, {USE_EAGER}",)
        raise


def attend(
    always_return_probs: bool,
    backend: Backend,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,  # wrappers pass these by position, in the order of transformers' sdpa
    scaling: float | None = None,
    is_causal: bool | None = None,  # the mask says
    position_bias: torch.Tensor | None = None,
    *,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    _refuse_what_would_be_ignored(module, others)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if q.shape[0] == 1:  # learned queries serve the whole batch
        q = q.expand(k.shape[0], -1, -1, -1)
    if torch.is_autocast_enabled(q.device.type):  # rotary embeddings leave q and k in float32, and v not
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    if indices is not None and (indices.ndim != 3 or indices.shape[:2] != q.shape[:2]):
        raise ValueError(f"indices must be [batch, q_len, top k], got {list(indices.shape)}: {USE_EAGER}")

    if sinks is not None and isinstance(attention_mask, LazyMask):  # `causal` would take the sink for the last token
        attention_mask = attention_mask.matrix()
    options, packing = options_of(attention_mask, position_bias, k.shape[1])
    if cu_seq_lens_q is not None and packing is None and options["mask"] is None and not torch.compiler.is_compiling():
        _warn_if_sequences_mix(cu_seq_lens_q, q)
    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "backend": backend}
    if dropout and module.training:
        options["dropout"] = dropout
    inputs = Inputs(q, k, v, options, packing, indices)
    if sinks is not None:
        inputs = _with_sink_key(inputs, sinks)

    with_probs = always_return_probs or output_attentions or _maps_are_being_recorded(module)
    out, probs = _results(inputs, probs_from_hooks(module, inputs), with_probs)
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(_refuse_second_derivative)
    return out, probs if probs is None or sinks is None else probs[..., :-1]
