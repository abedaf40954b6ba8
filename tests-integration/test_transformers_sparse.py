"""Models that pass their chosen keys as `indices` agree with their eager selves."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from tiny_models import WIDE_RANGE, assert_close, gradients, padded_batch, random_pair
from triton_attn_unfused import attention, attention_with_probs
from triton_attn_unfused._transformers import inputs
from triton_attn_unfused._transformers.masks import Packing
from triton_attn_unfused.transformers import intercept, register

SHORT, LONG = 12, 40  # only at the second does a mask outweigh the keys
MLA = WIDE_RANGE | {"num_key_value_heads": 2, "intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16}
MLA |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "index_n_heads": 16, "index_head_dim": 16}
MLA |= {"index_topk": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
MODELS = {
    "deepseek_v32": MLA,
    "glm_moe_dsa": MLA | {"indexer_types": ["full", "shared"]},
    "hy_v4": MLA,  # it has sinks
    "qwen4_text": WIDE_RANGE  # it has grouped heads, and chooses groups of tokens
    | {"layer_types": ["indexed_attention"] * 2, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 16}
    | {"hc_lowrank": 8, "indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 4},
}


@pytest.fixture
def sparse_attention(monkeypatch):
    monkeypatch.setattr(inputs, "sparse_attention", Mock(wraps=inputs.sparse_attention))
    return inputs.sparse_attention


@pytest.mark.parametrize("length", [SHORT, LONG])
@pytest.mark.parametrize("kind", MODELS)
def test_states_and_gradients(kind, length, device, sparse_attention):
    def step(model):
        states = model.train()(**batch, use_cache=False)[0][batch["attention_mask"].bool()]
        return states, gradients(model, states[:, 0].mean())

    batch = padded_batch(device, length)
    assert_close(*map(step, random_pair(kind, device, **MODELS[kind])))
    assert sparse_attention.call_count == (2 if length == LONG else 0)


@torch.no_grad()
def test_generation(device, sparse_attention):
    batch = padded_batch(device, LONG) | {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    models = random_pair("deepseek_v32", device, "triton", **MLA | {"num_hidden_layers": 1})
    assert_close(*(model.generate(**batch, eos_token_id=None).logits for model in models))
    assert sparse_attention.call_count == 1


@torch.no_grad()
def test_maps_and_hooks_see_the_choice(device, sparse_attention):
    def keep(call):
        seen.append(attention_with_probs(call.q, call.k, call.v, **call.options)[1])

    (model, eager), batch, seen = random_pair("deepseek_v32", device, **MLA), padded_batch(device, LONG), []
    expected = eager(**batch, output_attentions=True).attentions
    assert_close(model(**batch, output_attentions=True).attentions, expected)
    with intercept(model, keep):
        model(**batch)
    assert_close(seen, expected)
    assert sparse_attention.call_count == 2


@pytest.mark.parametrize("case", ["no mask", "boolean", "additive", "bias", "each head", "softcap", "dropout"])
def test_a_mask_that_lacks_the_choice_applies_too(case, device, sparse_attention):
    q, k, v = torch.randn(3, 2, 2, LONG, 16, device=device)
    indices = torch.rand(2, LONG, LONG + 2, device=device).argsort()[..., :8] - 1  # with -1, and one past the end
    chosen = (indices[..., None] == torch.arange(LONG, device=device)).any(2)[:, None]
    visible = torch.rand(2, 2 if case == "each head" else 1, LONG, LONG, device=device) < 0.9
    bias = torch.randn(visible.shape, device=device) * (case == "bias")
    mask = {"no mask": None, "boolean": visible}.get(case, bias.masked_fill(~visible, torch.finfo().min))
    options = {"softcap": {"softcap": 1.0}, "dropout": {"dropout": 0.5}}.get(case, {})
    register(backend="auto" if device.type == "cuda" else "torch")
    attend = transformers.AttentionInterface()["triton_unfused"]
    torch.manual_seed(1)
    out, _ = attend(torch.nn.Module(), q, k, v, mask, indices=indices, **options)
    torch.manual_seed(1)
    whole = bias.masked_fill(~(chosen & (visible | (mask is None))), -torch.inf)
    assert_close(out, attend(torch.nn.Module(), q, k, v, whole, **options)[0])
    assert sparse_attention.called == (case in ("no mask", "boolean", "additive"))


def test_chosen_keys_in_another_packed_sequence_are_hidden(device):
    q, k, v = torch.randn(3, 1, 40, 1, 16, device=device)
    indices = torch.rand(1, 40, 40, device=device).argsort()[..., :8]
    packing = Packing(torch.arange(40, device=device)[None] // 20, [20, 20])
    options = {"mask": None, "scale": None, "softcap": None, "sinks": None, "backend": "torch"}
    given = inputs.Inputs(q, k, v, options, packing, indices)
    torch.testing.assert_close(inputs.output_of(given), attention(q, k, v, **inputs.dense_options(given)))
