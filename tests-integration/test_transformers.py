"""`attn_implementation="triton_unfused"` gives what transformers' eager attention does."""

import copy
import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from matplotlib.image import imread
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from testkit.signatures import signature_line
from triton_attn_unfused import _transformers_masks
from triton_attn_unfused.transformers import register

PACKAGE = Path(__file__).parent.parent / "packages" / "triton-attn-unfused"
SENTENCES = ["The lighthouse keeper climbed the stairs every evening to", "Water boils when"]
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 16, "initializer_range": 0.3}
CONFIGS = {
    "llama": DECODER | {"num_hidden_layers": 1},
    "gemma2": DECODER | {"sliding_window": 3, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},  # it has sinks
    "opt": SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 32, "init_std": 0.3},  # it drops `output_attentions`
    "bloom": SMALL | {"initializer_range": 0.3},  # it adds the mask to its scores itself
}


@pytest.fixture(autouse=True)
def _registered():
    register(backend="triton")


def random_pair(kind, device, model_class=AutoModelForCausalLM, **settings):
    """One model's weights with our attention, and with eager attention."""
    models = []
    for name in ("triton_unfused", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | settings)
        models.append(model_class.from_config(config, attn_implementation=name).to(device).eval())
    return models


def padded_batch(device):
    tokens = torch.randint(1, 50, (2, 7), device=device)
    tokens[1, :3] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_same_maps(ours, theirs, real):
    """A query that is itself padding may have no key to attend, and eager attention then spreads it evenly."""
    assert len(ours) == len(theirs) > 0
    for pair in zip(ours, theirs, strict=True):
        torch.testing.assert_close(*(layer.transpose(1, 2)[real] for layer in pair), atol=1e-4, rtol=1e-4)


def assert_same_generation(models, batch, new_tokens, **options):
    options |= {"output_attentions": True, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    ours, theirs = (model.generate(**batch, max_new_tokens=new_tokens, pad_token_id=0, **options) for model in models)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-4)
    assert len(ours.attentions) == new_tokens
    for step, maps in enumerate(zip(ours.attentions, theirs.attentions, strict=True)):
        assert_same_maps(*maps, slice(None) if step else batch["attention_mask"].bool())


def pretrained_pair(name, model_class, device):
    names = ("triton_unfused", "eager")
    return [model_class.from_pretrained(name, attn_implementation=n, dtype=torch.float32).to(device) for n in names]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_decoders_generate_from_a_padded_batch(name, device):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    assert_same_generation(pretrained_pair(name, AutoModelForCausalLM, device), batch, new_tokens=2)


@pytest.mark.pretrained
@torch.no_grad()
def test_pretrained_bert_on_a_padded_batch(device):
    name = "google-bert/bert-base-uncased"
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to(device)
    ours, theirs = (
        model(**batch, output_attentions=True) for model in pretrained_pair(name, AutoModelForMaskedLM, device)
    )
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-4)
    assert_same_maps(ours.attentions, theirs.attentions, slice(None))


@pytest.mark.parametrize(("kind", "cache"), [*((kind, None) for kind in CONFIGS), ("llama", "static")])
def test_windows_caps_sinks_and_caches(kind, cache, device):
    options = {"cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
    assert_same_generation(random_pair(kind, device), padded_batch(device), new_tokens=3, **options)


@torch.no_grad()
def test_position_bias_and_cross_attention(device):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    batch = padded_batch(device) | {"decoder_input_ids": torch.randint(50, (2, 4), device=device)}
    ours, theirs = (model(**batch, output_attentions=True) for model in random_pair("t5", device, AutoModel, **sizes))
    for name in ("last_hidden_state", "encoder_attentions", "decoder_attentions", "cross_attentions"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_without_the_keyword_no_matrix_is_made(device, monkeypatch):
    (model, eager), batch = random_pair("gemma2", device), padded_batch(device)
    expected, real = eager(**batch).logits, batch["attention_mask"].bool()
    monkeypatch.delattr("triton_attn_unfused.transformers.attention_with_probs")
    monkeypatch.delattr(_transformers_masks.LazyMask, "matrix")
    torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_packed_sequences_chunks_and_a_mask_of_ones_own(device):
    def logits(model):
        first = model(tokens[:, :3])
        return [
            model(tokens, position_ids=torch.arange(7, device=device)[None] % 4, use_cache=False).logits,
            model(tokens[:, 3:], past_key_values=first.past_key_values).logits,
            model(tokens, attention_mask=mask).logits,
        ]

    tokens, mask = torch.randint(1, 50, (1, 7), device=device), torch.randn(1, 1, 7, 7, device=device)
    torch.testing.assert_close(*map(logits, random_pair("llama", device)), atol=1e-4, rtol=1e-4)


def test_training_through_the_logits_and_the_maps(device):
    def gradients(model):
        result = model.train()(tokens, labels=tokens, output_attentions=True)
        return torch.autograd.grad(
            result.loss + result.attentions[0].square().mean(), [result.attentions[0], *model.parameters()]
        )

    tokens = torch.randint(1, 50, (1, 7), device=device)
    torch.testing.assert_close(*map(gradients, random_pair("llama", device)), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_autocast(device):
    tokens = torch.randint(1, 50, (1, 7), device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        ours, theirs = (model(tokens).logits.float() for model in random_pair("llama", device))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@torch.no_grad()
def test_torch_compile(device, trace):
    (model, eager), batch = random_pair("llama", device), padded_batch(device)
    logits = [each(**batch, use_cache=False).logits for each in (trace(model), eager)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_hooks_can_keep_the_mask_and_always_see_the_maps(device):
    def seen_by_a_hook(model):
        seen = []
        model.model.layers[0].self_attn.register_forward_hook(
            lambda module, _, given, results: seen.extend([given["attention_mask"], results[1]]), with_kwargs=True
        )
        model(tokens)
        return seen

    register(always_return_probs=True, backend="triton")
    tokens = torch.randint(1, 50, (1, 7), device=device)
    (mask, probs), (eager_mask, eager_probs) = map(seen_by_a_hook, random_pair("llama", device))
    torch.testing.assert_close(probs, eager_probs, atol=1e-4, rtol=1e-4)
    for kept in mask, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)), mask.numpy(force=True):
        assert kept.tolist() == eager_mask.tolist()


def test_what_cannot_be_honoured_is_refused(device):
    model, tokens = random_pair("llama", device, attention_dropout=0.1)[0], padded_batch(device)["input_ids"]
    with pytest.raises(ValueError, match="cu_seq_lens_q must be None"):
        model(tokens, cu_seq_lens_q=torch.tensor([0, 7, 14]))
    with pytest.raises(ValueError, match="dropout must be 0 in training"):
        model.train()(tokens)
    with pytest.raises(ValueError, match="sinks must not require grad"):
        random_pair("gpt_oss", device)[0](tokens)
    for options in [{"name": "sdpa"}, {"name": "my_flash"}, {"name": 1}, {"always_return_probs": 1}, {"backend": ""}]:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must"):
            register(**options)


def test_an_argument_that_only_one_model_knows_is_refused(device, monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, gate=None): ...

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", eager_attention_forward)
    with pytest.raises(ValueError, match="gate must be None"):
        random_pair("llama", device)[0](padded_batch(device)["input_ids"], gate=torch.ones(2))


@pytest.mark.pretrained
def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._runtime.backend.interpreting", lambda: False)  # as a user's CPU runs them
    (snippet,) = re.findall(r"(?ms)^```py\n(.*?)^```", (PACKAGE / "README.md").read_text())
    exec(snippet, {})
    monkeypatch.setattr(sys, "argv", ["attention_map.py", str(tmp_path / "map.png")])
    drawn = runpy.run_path(str(PACKAGE / "examples" / "attention_map.py"))
    torch.testing.assert_close(drawn["probs"].sum(1).cpu(), torch.ones(len(drawn["tokens"])))
    assert imread(tmp_path / "map.png").shape == imread(PACKAGE / "examples" / "attention_map.png").shape


def test_the_signature_is_the_released_one():
    released = "register(name='triton_unfused', *, always_return_probs=False, backend='auto')"
    assert signature_line("register", register) == released
