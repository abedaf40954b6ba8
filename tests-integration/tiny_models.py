"""Small random models from transformers, with our attention and with eager attention."""

from functools import partial

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from triton_attn_unfused._transformers import layer, masks
from triton_attn_unfused.transformers import register

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
WIDE_RANGE = SMALL | {"initializer_range": 0.3}  # which keeps attention far from uniform
DECODER = WIDE_RANGE | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 16}
ENCODER = WIDE_RANGE | {"intermediate_size": 16}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 3, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},  # it has sinks
    "opt": SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 32, "init_std": 0.3},  # it drops `output_attentions`
    "bloom": WIDE_RANGE,  # it adds the mask to its scores itself
    "gpt2": WIDE_RANGE,
    "bert": ENCODER,
    "albert": ENCODER | {"embedding_size": 8},  # its layers are one module
    "vit": ENCODER | {"image_size": 8, "patch_size": 4},  # its layers have no `layer_idx`
    "t5": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2},
}

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def random_pair(kind, device, backend="torch", **settings):
    """One model's weights with our attention, and with eager attention."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    register(backend="triton" if device.type == "cuda" else backend)  # the interpreter is slow
    models = []
    for name in ("triton_unfused", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | settings)
        generates = kind != "bert" and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model = (AutoModelForCausalLM if generates else AutoModel).from_config(config, attn_implementation=name)
        models.append(model.to(device).eval())
    return models


def random_tokens(device, length=7):
    return torch.randint(1, 50, (2, length), device=device)


def padded_batch(device, length=7):
    tokens = random_tokens(device, length)
    tokens[1, :3] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def gradients(model, loss):
    wanted = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True), strict=True))


def forbid_matrices(monkeypatch):
    """Neither a map nor the whole of a mask can then be made."""
    monkeypatch.delattr(layer, "attention_with_probs")
    monkeypatch.delattr(masks.LazyMask, "matrix")
