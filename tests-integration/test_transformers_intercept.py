"""`intercept` shows each layer's attention to a hook, and uses the probabilities that it returns."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tiny_models import assert_close, forbid_matrices, gradients, padded_batch, random_pair, random_tokens
from triton_attn_unfused import attention_with_probs, key_mass, row_stats
from triton_attn_unfused.transformers import intercept


def probs_of(call):
    return attention_with_probs(call.q, call.k, call.v, **call.options)[1]


def without_head_0(call):
    return probs_of(call) * torch.arange(2, device=call.q.device)[:, None, None]


def ablated(llama, layer):
    llama.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(
        lambda _, given: given[0] * (torch.arange(32, device=given[0].device) >= 16)
    )
    return llama


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "gpt2", "bert", "albert", "vit"])
@torch.no_grad()
def test_a_call_describes_its_layer(kind, device):
    def look(call):
        assert model.get_submodule(call.name) is call.module
        layers.append(call.layer)
        seen.append([probs_of(call), key_mass(call.q, call.k, **call.options)])
        seen[-1].append(row_stats(call.q, call.k, **call.options)[1])

    (model, eager), layers, seen = random_pair(kind, device), [], []
    batch = {name: each.flip(1) for name, each in padded_batch(device, 5).items()}
    batch["attention_mask"][1, 2] = 1  # so that each query has a key in its window
    batch = {"pixel_values": torch.randn(2, 3, 8, 8, device=device)} if kind == "vit" else batch
    expected = eager(**batch, output_attentions=True)
    with intercept(model, look):
        assert_close(model(**batch)[0], expected[0])
    assert layers == ([0, 0] if kind == "albert" else [0, 1])
    assert_close(seen, [[each, each.sum(2), torch.special.entr(each).sum(3)] for each in expected.attentions])


@torch.no_grad()
def test_an_encoder_and_a_decoder_each_count_from_zero(device):
    def calls(part):
        seen = []
        with intercept(part, lambda call: seen.append((call.name, *probs_of(call).shape[2:])), layers=[1]):
            model(tokens, decoder_input_ids=tokens[:, :4])
        return seen

    model, tokens = random_pair("t5", device)[0], random_tokens(device)
    assert calls(model) == [
        ("encoder.block.1.layer.0.SelfAttention", 7, 7),
        ("decoder.block.1.layer.0.SelfAttention", 4, 4),
        ("decoder.block.1.layer.1.EncDecAttention", 4, 7),
    ]
    assert calls(model.encoder) == [("block.1.layer.0.SelfAttention", 7, 7)]


def test_returned_probabilities_replace_the_layers_own(device, backend):
    (model, eager), tokens = random_pair("llama", device, backend), random_tokens(device)
    gates = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    with intercept(model, lambda call: probs_of(call) * gates[:, None, None], layers=[1]):
        ours = model(tokens, labels=tokens, output_attentions=True)
    theirs = ablated(eager, 1)(tokens, labels=tokens, output_attentions=True)
    assert_close(ours.logits, theirs.logits)
    assert_close(ours.attentions, (theirs.attentions[0], theirs.attentions[1] * gates[:, None, None]))
    (gate_gradient,) = torch.autograd.grad(ours.loss, gates, retain_graph=True)
    expected = gradients(eager, theirs.loss)
    assert_close(gradients(model, ours.loss), expected)
    name = "model.layers.1.self_attn.o_proj.weight"  # a gate scales its head's columns of this
    assert_close(gate_gradient[1], (expected[name] * eager.get_parameter(name)).sum())


@torch.no_grad()
def test_other_layers_and_hooks_that_return_none_make_no_matrix(device, monkeypatch):
    (model, eager), batch, masses = random_pair("llama", device), padded_batch(device), []
    forbid_matrices(monkeypatch)
    with intercept(model, lambda call: masses.append(key_mass(call.q, call.k, **call.options))):
        model(**batch)
    assert_close(masses[1].sum(2), torch.tensor([[7.0, 7], [4, 4]], device=device))
    with intercept(model, without_head_0, layers=range(1)):
        assert_close(model(**batch).logits[:, 3:], ablated(eager, 0)(**batch).logits[:, 3:])


@torch.no_grad()
def test_options_hold_dropout_only_in_training(device):
    model, seen = random_pair("llama", device, attention_dropout=0.25)[0], []
    with intercept(model, lambda call: seen.append(call.options.pop("dropout", None)), layers=[0]):
        for training in False, True:
            model.train(training)(random_tokens(device))
    assert seen == [None, 0.25]


@torch.no_grad()
def test_a_hook_reaches_only_its_model_and_its_block(device):
    def fail(call):
        raise ValueError("from the hook")

    (model, eager), other, tokens = random_pair("llama", device), random_pair("llama", device)[0], random_tokens(device)
    expected = eager(tokens).logits
    with intercept(model, fail):
        assert_close(other(tokens).logits, expected)
        copied = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"^from the hook$"), intercept(model, fail):
        model(tokens)
    for each in model, copied:
        assert_close(each(tokens).logits, expected)


@torch.no_grad()
def test_nesting(device):
    (model, eager), tokens, order = random_pair("llama", device), random_tokens(device), []
    with intercept(model, without_head_0, layers=[0]), intercept(model, lambda call: order.append("outer")):
        with intercept(model, lambda call: order.append("inner"), layers=[1]):
            assert_close(model(tokens).logits, ablated(eager, 0)(tokens).logits)
        with pytest.raises(ValueError, match="only one hook may return"), intercept(model, probs_of):
            model(tokens)
        with intercept(model, without_head_0, layers=[1]):
            assert_close(model(tokens).logits, ablated(eager, 1)(tokens).logits)
    assert order[:3] == ["outer", "outer", "inner"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_their_hook_until_the_backward_pass(reentrant, device):
    (model, eager), tokens = random_pair("llama", device), random_tokens(device)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = [dict(vars(module)) for module in model.modules()]
    with intercept(model, without_head_0, layers=[0]):
        edited = model(tokens, labels=tokens).loss
    assert [vars(module) for module in model.modules()] == before
    (edited + model(tokens, labels=tokens).loss).backward()
    expected = eager(tokens, labels=tokens).loss + ablated(eager, 0)(tokens, labels=tokens).loss
    assert_close({name: each.grad for name, each in model.named_parameters()}, gradients(eager, expected))


@torch.no_grad()
def test_a_compiled_model_has_the_hook_only_within_the_block(device, trace):
    (model, eager), tokens = random_pair("llama", device, num_hidden_layers=1), random_tokens(device)
    compiled = torch.compile(model, fullgraph=True, backend=(counter := CompileCounter()))
    plain = compiled(tokens, use_cache=False).logits
    assert_close(plain, eager(tokens).logits)
    with intercept(compiled, without_head_0):
        assert_close(compiled(tokens, use_cache=False).logits, ablated(eager, 0)(tokens).logits)
    assert torch.equal(compiled(tokens, use_cache=False).logits, plain)
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda probs: probs[:, :1], ValueError, r"shape \[2, 2, 7, 7\], got \[2, 1, 7, 7\]"),
        (lambda probs: probs[..., 1:], ValueError, "shape"),
        (lambda probs: probs.to("meta"), ValueError, "be on"),
        (lambda probs: probs > 0, TypeError, "bool"),
        (lambda probs: (probs, probs), TypeError, "got tuple"),
    ],
)
def test_a_bad_result_names_its_layer(edit, error, message, device):
    model = random_pair("llama", device)[0]
    with (
        intercept(model, lambda call: edit(probs_of(call)), layers=[1]),
        pytest.raises(error, match=f"the hook's result in model.layers.1.self_attn must .*{message}"),
    ):
        model(random_tokens(device))


def test_bad_arguments(device):
    model, eager = random_pair("llama", device)
    for unusable in eager, random_pair("bloom", device)[0], model.lm_head:
        with pytest.raises(ValueError, match='attn_implementation="triton_unfused"'):
            intercept(unusable, probs_of)
    for layers in [2], [0, -1]:
        with pytest.raises(ValueError, match=r"layers must be among the attention layers \[0, 1\]"):
            intercept(model, probs_of, layers=layers)
    for layers in 1, "0", [0.0], [True], torch.tensor([True, False]):
        with pytest.raises(TypeError, match="layers must be None or an iterable of ints"):
            intercept(model, probs_of, layers=layers)
    with pytest.raises(TypeError, match="hook must be callable"):
        intercept(model, None)
    with pytest.raises(TypeError, match="model must be"):
        intercept("gpt2", probs_of)
