"""GPT-2 generates the same tokens as in transformers when its cache is paged and its attention is ours."""

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import kv_copy
import sparse_pagetable
import triton_attn_unfused
from pipeline.batch import Batch
from pipeline.pages import Pages

SENTENCES = [
    "The lighthouse keeper climbed the stairs every evening, and from the top he could see",
    "Water boils at a lower temperature when",
    "In 1969, the first people to walk on the Moon were",
]
NEW_TOKENS, PAGE_SIZE = 6, 4


@torch.no_grad()
def generate_paged(model, prompts):
    """Greedy tokens `[requests, NEW_TOKENS]`, and the logits that chose them."""
    config, device, gpt = model.config, model.device, model.transformer
    row = config.n_head, config.n_embd // config.n_head
    pages = Pages([len(prompt) + NEW_TOKENS for prompt in prompts], PAGE_SIZE, device)
    caches = torch.full((config.n_layer, 2, pages.count, PAGE_SIZE, *row), torch.nan, device=device)
    tokens, batch, logits = torch.cat(prompts), Batch([range(len(prompt)) for prompt in prompts]), []

    for _ in range(NEW_TOKENS):
        pages.make_room(batch)
        # Requests are padded on the left to one width, with position -1. Padding is never written or attended to.
        width, context = max(map(len, batch.positions)), max(run.stop for run in batch.positions)
        positions = torch.tensor([[-1] * (width - len(run)) + list(run) for run in batch.positions], device=device)
        everything = torch.arange(context, device=device).expand(len(prompts), -1)
        options = {"page_size": PAGE_SIZE, "backend": "triton"}
        new_slots = sparse_pagetable.lookup(pages.table, positions, **options).flatten()
        seen_slots = sparse_pagetable.lookup(pages.table, everything, lengths=positions[:, -1] + 1, **options)
        mask = (everything[:, None] <= positions[:, :, None])[:, None]

        hidden = torch.zeros(*positions.shape, config.n_embd, device=device)
        hidden[positions >= 0] = gpt.wte(tokens) + gpt.wpe(batch.packed_positions(device))
        for block, (k_cache, v_cache) in zip(gpt.h, caches, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(hidden)).unflatten(2, (3, *row)).unbind(2)
            k, v = k.flatten(0, 1), v.flatten(0, 1)
            kv_copy.scatter_kv(k_cache, v_cache, new_slots, k, v, paged=True, backend="triton")
            k, v = (kv_copy.gather(cache, seen_slots, paged=True, backend="triton") for cache in (k_cache, v_cache))
            attended = triton_attn_unfused.attention(q, k, v, mask=mask, backend="triton")
            hidden = hidden + block.attn.c_proj(attended.flatten(2))
            hidden = hidden + block.mlp(block.ln_2(hidden))

        logits.append(model.lm_head(gpt.ln_f(hidden[:, -1])))
        tokens, batch = logits[-1].argmax(1), Batch([range(run.stop, run.stop + 1) for run in batch.positions])
    logits = torch.stack(logits, dim=1)
    return logits.argmax(2), logits


def assert_generates_as_transformers(model, prompts):
    tokens, logits = generate_paged(model, prompts)
    for request, prompt in enumerate(prompts):
        expected = model.generate(
            prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert tokens[request].tolist() == expected.sequences[0, len(prompt) :].tolist()
        torch.testing.assert_close(logits[request], torch.cat(expected.logits), atol=1e-3, rtol=1e-4)


@pytest.mark.pretrained
def test_distilgpt2_on_real_sentences(device):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").to(device).eval()
    assert_generates_as_transformers(model, [torch.tensor(tokenizer.encode(s), device=device) for s in SENTENCES])


def test_random_weights(device):
    config = GPT2Config(
        vocab_size=99, n_embd=64, n_layer=2, n_head=2, initializer_range=0.3, bos_token_id=0, eos_token_id=0
    )
    prompts = [torch.randint(1, 99, (length,), device=device) for length in (13, 1, 6)]
    assert_generates_as_transformers(GPT2LMHeadModel(config).to(device).eval(), prompts)
