"""Training with `attn_implementation="triton_unfused"`: dropout, learned sinks and packed batches."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from tiny_models import assert_close, forbid_matrices, gradients, random_pair, random_tokens
from triton_attn_unfused import attention_with_probs
from triton_attn_unfused.transformers import intercept


def packed_batch(device):
    sequences = [{"input_ids": torch.randint(1, 50, (length,)).tolist()} for length in (5, 1, 7)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(sequences)
    return {name: each.to(device) if torch.is_tensor(each) else each for name, each in batch.items()}


def test_gradients_flow_through_the_logits_and_the_maps(device):
    def step(model):
        result = model.train()(tokens, labels=tokens, output_attentions=True)
        loss = result.loss + result.attentions[0].square().mean()
        return torch.autograd.grad(loss, [result.attentions[0], *model.parameters()])

    tokens = random_tokens(device)
    assert_close(*map(step, random_pair("llama", device, "triton", num_hidden_layers=1)))


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5"])
def test_fine_tuning_with_the_default_dropout(kind, device):
    def loss(**options):
        result = model(**batch, **options)
        return torch.nn.functional.cross_entropy(result[0].flatten(0, 1), tokens.flatten() % 16), result

    model, tokens = random_pair(kind, device)[0], random_tokens(device, 12)
    batch = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if kind == "t5" else {})
    (before, result), maps = loss(output_attentions=True), "encoder_attentions" if kind == "t5" else "attentions"
    visible = torch.stack(result[maps]) > 0
    model.train()
    dropped = torch.stack(loss(output_attentions=True)[1][maps])[visible] == 0
    assert 0.05 < dropped.float().mean() < 0.15  # the default is 0.1
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(12):
        optimizer.zero_grad()
        loss()[0].backward()
        optimizer.step()
    model.eval()
    assert loss()[0] < 0.6 * before


def test_checkpointing_drops_the_same_probabilities(device):
    def step():
        torch.manual_seed(1)
        return gradients(model, model(tokens, labels=tokens, use_cache=False).loss)

    model, tokens = random_pair("llama", device, attention_dropout=0.5)[0].train(), random_tokens(device)
    expected = step()
    model.gradient_checkpointing_enable()
    assert_close(step(), expected)
    model.eval()
    assert not torch.allclose(step()["lm_head.weight"], expected["lm_head.weight"], atol=1e-3)


def test_learned_sinks(device):
    tokens = random_tokens(device)
    ours, theirs = (gradients(each, each(tokens, labels=tokens).loss) for each in random_pair("gpt_oss", device))
    assert_close(ours, theirs)
    assert ours["model.layers.0.self_attn.sinks"].abs().min() > 1e-3


def test_a_sink_for_each_query(device):
    def step(model):
        result = model(tokens, output_attentions=True)
        return result[0], result.attentions, gradients(model, result[0][..., 0].mean())

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3, "pad_token_id": 0}
    sizes |= {"intermediate_size": 16, "moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 1}
    tokens = random_tokens(device)
    ours, theirs = map(step, random_pair("inkling2_text", device, **sizes))
    assert_close(ours, theirs)
    assert ours[1][0].sum(3).min() < 0.9


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_packed_batch_trains_without_a_matrix(kind, device, monkeypatch):
    def step(model):
        loss = model.train()(**batch, use_cache=False).loss
        return loss, gradients(model, loss)

    (model, eager), batch = random_pair(kind, device), packed_batch(device)
    forbid_matrices(monkeypatch)
    monkeypatch.delattr("triton_attn_unfused._transformers.inputs.dense_options")
    assert_close(step(model), step(eager))


@torch.no_grad()
def test_rows_that_are_packed_differently_and_their_maps(device):
    def keep(call):
        seen.append(attention_with_probs(call.q, call.k, call.v, **call.options)[1])

    (model, eager), seen = random_pair("gemma2", device), []
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4]], device=device)
    batch = {"input_ids": random_tokens(device), "position_ids": positions, "use_cache": False}
    expected = eager(**batch, output_attentions=True)
    assert_close(model(**batch, output_attentions=True).attentions, expected.attentions)
    with intercept(model, keep):
        assert_close(model(**batch).logits, expected.logits)
    assert_close(seen, expected.attentions)


@torch.no_grad()
def test_packed_sequences_that_transformers_leaves_joined_get_a_warning(device, recwarn):
    (model, eager), batch = random_pair("llama", device), packed_batch(device)
    apart = model(**batch, use_cache=False).loss
    assert not [each for each in recwarn if "packed" in str(each.message)]
    with pytest.warns(UserWarning, match="attend to each other.*use_cache=False"):
        joined = model(**batch, use_cache=True).loss
    assert_close(joined, eager(**batch, use_cache=True).loss)
    assert abs(joined - apart) > 0.01
