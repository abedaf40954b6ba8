"""Which hooks run in which attention modules."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from .._runtime.checks import FLOAT_DTYPES, check_tensor
from .inputs import Inputs, dense_options


class Call:
    """The inputs of one attention layer, which `intercept` passes to a hook.

    `attention_with_probs(call.q, call.k, call.v, **call.options)` computes the layer's attention.

    Attributes:
        layer: the module's `layer_idx`, or if it has none, its place in its stack of layers.
        name: the attention module's name in the model that was given to `intercept`.
        module: the attention module.
        q: `[batch, q_len, heads, dim]`, after any rotary embedding.
        k: `[batch, k_len, kv_heads, dim]`, after any rotary embedding, and including the cached keys.
        v: `[batch, k_len, kv_heads, v_dim]`, including the cached values.
    """

    def __init__(self, layer: int, name: str, module: torch.nn.Module, inputs: Inputs) -> None:
        self.layer, self.name, self.module, self._inputs = layer, name, module, inputs
        self.q, self.k, self.v = inputs.q, inputs.k, inputs.v

    @property
    def options(self) -> dict[str, Any]:
        """The layer's keyword arguments for `attention`, as a new dict. It has `dropout` only if the layer uses it."""
        return dense_options(self._inputs)


Hook = Callable[[Call], torch.Tensor | None]
Places = dict[torch.nn.Module, tuple[int, str]]  # each attention module's layer and name


class Interception:
    def __init__(self, hook: Hook, places: Places) -> None:
        self.hook, self.places = hook, places


# These are kept apart from the modules, so that a copy of a model has no hooks.
_active: list[Interception] = []


def probs_from_hooks(module: torch.nn.Module, inputs: Inputs) -> torch.Tensor | None:
    probs = None
    for interception in tuple(_active):
        if module not in interception.places:
            continue
        layer, name = interception.places[module]
        result = interception.hook(Call(layer, name, module, inputs))
        if result is None:
            continue
        if probs is not None:
            raise ValueError(f"only one hook may return probabilities in {name}, got two: make both edits in one hook")
        batch, q_len, heads, _ = inputs.q.shape
        shape = [batch, heads, q_len, inputs.k.shape[1]]
        check_tensor(f"the hook's result in {name}", result, shape, dtypes=FLOAT_DTYPES, device=inputs.q.device)
        probs = result
    return probs


def _uses_the_interface(module_class: type) -> bool:
    """transformers marks attention modules in no other way than that their code looks up an implementation."""
    methods = (each for base in module_class.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    codes = (getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods)
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def attention_modules(model: torch.nn.Module, implementations: Container[str]) -> Places:
    """Those that use one of these implementations. Without a `layer_idx`, those of one stack are counted in order."""
    classes = {type(module) for module in model.modules() if not isinstance(module, PreTrainedModel)}
    classes = set(filter(_uses_the_interface, classes))
    places: Places = {}
    counts: Counter[str] = Counter()
    for name, module in model.named_modules():
        implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if type(module) in classes and implementation in implementations:
            stack, index = re.sub(r"\b\d+\b", "", name), getattr(module, "layer_idx", None)
            places[module] = index if isinstance(index, int) else counts[stack], name
            counts[stack] += 1
    return places


@contextmanager
def _activated(interception: Interception) -> Iterator[None]:
    if interception in _active:
        yield
        return
    _active.append(interception)
    try:
        yield
    finally:
        _active.remove(interception)


def _checkpoint_with_hook(
    interception: Interception, checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A checkpointed layer runs again in the backward pass, perhaps after the `with` block, and must do the same."""

    def layer_with_hook(*args: Any, **kwargs: Any) -> Any:
        with _activated(interception):
            return layer(*args, **kwargs)

    return checkpoint(layer_with_hook if interception in _active else layer, *args, **kwargs)


@contextmanager
def intercepting(model: torch.nn.Module, hook: Hook, places: Places) -> Iterator[None]:
    interception, name = Interception(hook, places), "_gradient_checkpointing_func"
    checkpoints = [
        (module, original, partial(_checkpoint_with_hook, interception, original))
        for module in model.modules()
        if (original := vars(module).get(name))
    ]
    for module, _, replacement in checkpoints:
        setattr(module, name, replacement)
    try:
        with _activated(interception):
            yield
    finally:
        for module, original, replacement in checkpoints:
            if getattr(module, name) is replacement:
                setattr(module, name, original)
