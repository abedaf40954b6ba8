"""Use this package as the attention of a Hugging Face model, and read or edit the model's heads with hooks.

Importing this module needs transformers, at version 5.17 or later.
"""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from operator import index

import torch

from ._runtime.backend import Backend, check_backend
from ._runtime.checks import check_bool

_OLDEST = 5, 17
_NEEDS = "triton_attn_unfused.transformers needs transformers {}.{} or later".format(*_OLDEST)

try:
    import transformers

    from ._transformers.hooks import Call, Hook, attention_modules, intercepting
    from ._transformers.layer import attend
    from ._transformers.masks import make_mask
except ImportError as error:
    raise ImportError(f"{_NEEDS}: install the [transformers] extra") from error

__all__ = ["Call", "intercept", "register"]

_names: set[str] = set()


def register(name: str = "triton_unfused", *, always_return_probs: bool = False, backend: Backend = "auto") -> None:
    """Register this attention with transformers, so that a model can be loaded with `attn_implementation=name`.

    A model that is called with `output_attentions=True` then returns its attention maps. Registering a name again also
    changes the models that already use it.

    Args:
        name: what to call this implementation. It must be a Python identifier that does not contain "eager", "sdpa",
            "flash" or "flex_attention", since transformers gives those a meaning.
        always_return_probs: whether to compute the maps in every call, even if they were not asked for. Use it to read
            them in PyTorch's forward hooks, with a model such as Falcon that does not pass `output_attentions` on, or
            for GPT-2's maps under gradient checkpointing.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _OLDEST:
        raise ImportError(f"{_NEEDS}, got {transformers.__version__}: upgrade it")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, got {type(name).__name__}")
    # transformers gives meaning to these wherever they appear in a name.
    if not name.isidentifier() or any(word in name for word in ("eager", "sdpa", "flash", "flex_attention")):
        raise ValueError(f"name must be an identifier that holds none of transformers' own names, got {name!r}")
    check_bool("always_return_probs", always_return_probs)
    check_backend(backend)
    transformers.AttentionInterface.register(name, partial(attend, always_return_probs, backend))
    transformers.AttentionMaskInterface.register(name, make_mask)
    _names.add(name)


def _layer_numbers(layers: Iterable[int]) -> set[int]:
    try:
        given = list(layers.tolist() if isinstance(layers, torch.Tensor) else layers)
        if not any(isinstance(each, bool) for each in given):
            return set(map(index, given))
    except TypeError:
        pass
    raise TypeError(f"layers must be None or an iterable of ints, got {layers!r}")


def intercept(
    model: torch.nn.Module, hook: Hook, *, layers: Iterable[int] | None = None
) -> AbstractContextManager[None]:
    """Within a `with` block, run `hook(call)` before the attention of each chosen layer.

    Args:
        model: a model that uses a registered implementation, or a part of one, such as its encoder.
        hook: a function that takes a `Call`. If it returns None, the layer runs as usual. If it returns float
            probabilities `[batch, heads, q_len, k_len]`, they weight the values in place of the layer's own, with no
            further mask, normalisation or dropout. Gradients flow through them, and `output_attentions` shows them.
        layers: the values of `call.layer` for which to run the hook. The default is every layer. A number that no
            attention layer has is refused.

    Returns:
        A context manager. The hook is removed when its block ends.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not callable(hook):
        raise TypeError(f"hook must be callable, got {type(hook).__name__}")
    places = attention_modules(model, _names)
    if not places:
        raise ValueError(
            f"model must have a layer that uses triton_unfused, got a {type(model).__name__} with none: call "
            'register(), and load it with attn_implementation="triton_unfused". A model that does not use '
            "transformers' attention interface cannot be intercepted"
        )
    known = {layer for layer, _ in places.values()}
    chosen = known if layers is None else _layer_numbers(layers)
    if chosen - known:
        raise ValueError(f"layers must be among the attention layers {sorted(known)}, got {sorted(chosen - known)}")
    return intercepting(model, hook, {module: place for module, place in places.items() if place[0] in chosen})
