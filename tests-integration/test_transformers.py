"""`attn_implementation="triton_unfused"` gives what transformers' eager attention does."""

import copy
import pickle

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, DynamicCache

from testkit.signatures import signature_line
from tiny_models import assert_close, forbid_matrices, padded_batch, random_pair, random_tokens
from triton_attn_unfused.transformers import intercept, register

SENTENCES = ["The lighthouse keeper climbed the stairs every evening to", "Water boils when"]


def assert_same_maps(ours, theirs, real):
    """A query that is itself padding may have no key to attend, and eager attention then spreads it evenly."""
    assert len(ours) == len(theirs) > 0
    for pair in zip(ours, theirs, strict=True):
        assert_close(*(layer.transpose(1, 2)[real] for layer in pair))


def assert_same_generation(models, batch, new_tokens, **options):
    options |= {"output_attentions": True, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    ours, theirs = (model.generate(**batch, max_new_tokens=new_tokens, pad_token_id=0, **options) for model in models)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-4)
    assert len(ours.attentions) == new_tokens
    for step, maps in enumerate(zip(ours.attentions, theirs.attentions, strict=True)):
        assert_same_maps(*maps, slice(None) if step else batch["attention_mask"].bool())


def pretrained_pair(name, model_class, device):
    # The interpreter is slow, so it gets only the model with the fewest layers.
    register(backend="triton" if device.type == "cuda" or "distil" in name else "torch")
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


@pytest.mark.parametrize(
    ("kind", "cache"), [*((kind, None) for kind in ("llama", "gemma2", "gpt_oss", "opt", "bloom")), ("llama", "static")]
)
def test_windows_caps_sinks_and_caches(kind, cache, device):
    options = {"cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
    assert_same_generation(random_pair(kind, device, "triton"), padded_batch(device), new_tokens=3, **options)


@torch.no_grad()
def test_position_bias_and_cross_attention(device):
    batch = padded_batch(device) | {"decoder_input_ids": torch.randint(50, (2, 4), device=device)}
    ours, theirs = (model(**batch, output_attentions=True) for model in random_pair("t5", device, "triton"))
    for name in ("last_hidden_state", "encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_close(ours[name], theirs[name])


@torch.no_grad()
def test_without_the_keyword_no_matrix_is_made(device, monkeypatch):
    (model, eager), batch = random_pair("gemma2", device), padded_batch(device)
    expected, real = eager(**batch).logits, batch["attention_mask"].bool()
    forbid_matrices(monkeypatch)
    assert_close(model(**batch).logits[real], expected[real])


@torch.no_grad()
def test_chunks_and_a_mask_of_ones_own(device):
    def logits(model):
        cache = DynamicCache()
        model(tokens[:, :3], None, None, cache)
        return [
            model(tokens[:, 3:], None, None, cache).logits,
            model(tokens, attention_mask=mask).logits,
        ]

    tokens, mask = torch.randint(1, 50, (1, 7), device=device), torch.randn(1, 1, 7, 7, device=device)
    assert_close(*map(logits, random_pair("llama", device)))


@torch.no_grad()
def test_autocast(device):
    tokens = torch.randint(1, 50, (1, 7), device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        ours, theirs = (model(tokens).logits.float() for model in random_pair("llama", device, "triton"))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@torch.no_grad()
def test_torch_compile(device, trace):
    (model, eager), batch = random_pair("llama", device, "triton", num_hidden_layers=1), padded_batch(device)
    logits = [each(**batch, use_cache=False).logits for each in (trace(model), eager)]
    assert_close(*logits)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@torch.no_grad()
def test_a_layer_that_is_compiled_alone_is_one_graph(kind, device, trace):
    models, batch, counter = random_pair(kind, device), padded_batch(device), CompileCounter()
    model, eager = (each.model if kind == "llama" else each.encoder for each in models)
    (model.layers if kind == "llama" else model.block)[0].compile(fullgraph=True, backend=counter)
    real = batch["attention_mask"].bool()
    assert_close(*(each(**batch, use_cache=False).last_hidden_state[real] for each in (model, eager)))
    assert counter.frame_count == 1


@torch.no_grad()
def test_a_layer_that_is_compiled_alone_still_gives_its_map(device, trace):
    models, tokens = random_pair("opt", device), random_tokens(device)
    models[0].model.decoder.layers[0].compile(backend="eager")
    models[0](tokens, use_cache=False)
    assert_close(*(model(tokens, use_cache=False, output_attentions=True).attentions for model in models))


@torch.no_grad()
def test_hooks_can_keep_the_mask_and_always_see_the_maps(device):
    def seen_by_a_hook(model):
        seen = []
        model.model.layers[0].self_attn.register_forward_hook(
            lambda module, _, given, results: seen.extend([given["attention_mask"], results[1]]), with_kwargs=True
        )
        model(tokens)
        return seen

    models, tokens = random_pair("llama", device), random_tokens(device)
    register(always_return_probs=True)
    (mask, probs), (eager_mask, eager_probs) = map(seen_by_a_hook, models)
    assert_close(probs, eager_probs)
    for kept in mask, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)), mask.numpy(force=True):
        assert kept.tolist() == eager_mask.tolist()


@torch.no_grad()
def test_decoding_from_caches_of_different_lengths(device):
    def decode(model, batch):
        cache, mask = DynamicCache(), torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        model(*batch.values(), None, cache)
        evicted = cache.layers[1]
        evicted.keys, evicted.values = evicted.keys[:, :, 3:], evicted.values[:, :, 3:]
        return model(batch["input_ids"][:, -1:], mask, None, cache).logits

    (model, sdpa), batch = random_pair("llama", device), padded_batch(device)
    sdpa.set_attn_implementation("sdpa")
    unpadded = batch | {"attention_mask": torch.ones_like(batch["attention_mask"])}
    assert_close(decode(model, unpadded), decode(sdpa, unpadded))
    with pytest.raises(ValueError, match=r"this layer's 5 keys, got 8: .* without padding"):
        decode(model, batch)


def test_a_wrapper_may_pass_dropout_by_position(device, monkeypatch):
    def wrapper(module, query, key, value, mask, dropout, **others):
        return attend(module, query, key, value, mask, dropout, **others)

    model, tokens = random_pair("llama", device, attention_dropout=0.5)[0].train(), random_tokens(device)
    attend = transformers.AttentionInterface()["triton_unfused"]
    torch.manual_seed(1)
    expected = model(tokens).logits
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "triton_unfused", wrapper)
    torch.manual_seed(1)
    assert torch.equal(model(tokens).logits, expected)


def test_one_query_may_serve_a_batch(device):
    module = random_pair("llama", device)[0].model.layers[0].self_attn
    query, (key, value) = torch.randn(1, 2, 3, 16, device=device), torch.randn(2, 4, 2, 5, 16, device=device)
    out, _ = transformers.AttentionInterface()["triton_unfused"](module, query, key, value, None)
    assert_close(out.transpose(1, 2), (query @ key.mT / 4).softmax(3) @ value)


@pytest.mark.parametrize(
    ("argument", "advice"),
    [("cache", "generate"), ("head_mask", "intercept"), ("block_indices", '"eager"'), ("indices", '"eager"')],
)
def test_a_refused_argument_comes_with_advice(argument, advice, device):
    module, states = random_pair("llama", device)[0].model.layers[0].self_attn, torch.ones(1, 2, 3, 16, device=device)
    with pytest.raises(ValueError, match=f"^{argument} must .*{advice}"):
        transformers.AttentionInterface()["triton_unfused"](module, *[states] * 3, None, **{argument: torch.ones(2)})


def test_what_the_operations_refuse_comes_with_advice(device):
    model, tokens = random_pair("llama", device)[0], random_tokens(device)
    advice = 'load the model with attn_implementation="eager"'
    with pytest.raises(RuntimeError, match=f"create_graph=True.*{advice}"):
        torch.autograd.grad(model(tokens).logits.sum(), model.model.embed_tokens.weight, create_graph=True)
    states = torch.randn(1, 7, 32, device=device)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match=advice):
        model(inputs_embeds=torch.autograd.forward_ad.make_dual(states, states))
    with pytest.raises(TypeError, match=f"float64.*{advice}"):
        model.double()(tokens)


def test_register_refuses_bad_arguments_and_an_old_transformers(monkeypatch):
    for options in [{"name": "sdpa"}, {"name": "my_flash"}, {"name": 1}, {"always_return_probs": 1}, {"backend": ""}]:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must"):
            register(**options)
    for version in "5.9.0", "5.16.2.dev0", "4.57.1":
        monkeypatch.setattr("triton_attn_unfused.transformers.transformers.__version__", version)
        with pytest.raises(ImportError, match=f"5.17 or later, got {version}"):
            register("too_old")
    assert "too_old" not in transformers.AttentionInterface()


def test_an_argument_that_only_one_model_knows_is_refused(device, monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, gate=None): ...

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", eager_attention_forward)
    with pytest.raises(ValueError, match=r"gate must be None.*eager"):
        random_pair("llama", device)[0](padded_batch(device)["input_ids"], gate=torch.ones(2))


def test_the_signatures_are_the_released_ones():
    released = "register(name='triton_unfused', *, always_return_probs=False, backend='auto')"
    assert signature_line("register", register) == released
    assert signature_line("intercept", intercept) == "intercept(model, hook, *, layers=None)"
