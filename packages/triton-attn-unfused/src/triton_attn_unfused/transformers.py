"""`attn_implementation="triton_unfused"` for Hugging Face's transformers. Importing this needs that package."""

import sys
from functools import partial
from typing import Any

import torch

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError(
        "triton_attn_unfused.transformers needs transformers 5: install the [transformers] extra"
    ) from error

from ._attention import attention, attention_with_probs
from ._runtime.backend import Backend, check_backend
from ._runtime.checks import check_bool
from ._transformers_masks import make_mask, options_of

__all__ = ["register"]

# What other implementations act on and this one cannot: packed sequences, paged caches and chosen keys.
_REFUSED = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "cache", "indices", "block_indices", "head_mask"})


def _refuse_what_would_be_ignored(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    """That includes whatever else a model's own eager attention takes by name, since it must change the result."""
    code = getattr(getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None), "__code__", None)
    named = () if code is None else code.co_varnames[: code.co_argcount]
    for name, given in arguments.items():
        # A sliding window is already in the mask.
        if given is not None and name != "sliding_window" and (name in _REFUSED or name in named):
            raise ValueError(f"{name} must be None, got one that triton_unfused cannot honour: use eager attention")


def _maps_are_being_recorded() -> bool:
    """Several models drop `output_attentions` on the way here. transformers' recorder knows, but is private."""
    recorder = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    wanted = None if recorder is None else recorder.get()
    return any("attentions" in name for name in wanted or ())


def _attend(
    always_return_probs: bool,
    backend: Backend,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if dropout and module.training:
        raise ValueError(f"dropout must be 0 in training, got {dropout}: call model.eval(), or set it in the config")
    _refuse_what_would_be_ignored(module, others)

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if torch.is_autocast_enabled(q.device.type):  # rotary embeddings leave q and k in float32, and v not
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    options = options_of(attention_mask, position_bias, k.shape[1])
    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "backend": backend}
    if always_return_probs or output_attentions or _maps_are_being_recorded():
        return attention_with_probs(q, k, v, **options)
    return attention(q, k, v, **options), None


def register(name: str = "triton_unfused", *, always_return_probs: bool = False, backend: Backend = "auto") -> None:
    """Make `attn_implementation=name` available. Registering a name again also changes the models that use it.

    A call with `output_attentions=True` gets the probabilities. Without it they are never stored.

    Args:
        name: what to call this implementation.
        always_return_probs: compute them in every call, for hooks and for models that do not pass that request on.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, got {type(name).__name__}")
    # transformers gives meaning to these wherever they appear in a name.
    if not name.isidentifier() or any(word in name for word in ("eager", "sdpa", "flash", "flex_attention")):
        raise ValueError(f"name must be an identifier that holds none of transformers' own names, got {name!r}")
    check_bool("always_return_probs", always_return_probs)
    check_backend(backend)
    AttentionInterface.register(name, partial(_attend, always_return_probs, backend))
    AttentionMaskInterface.register(name, make_mask)
