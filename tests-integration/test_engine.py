"""The example engine gives transformers' greedy tokens."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from engine.model import PAGE_SIZE, DecodeGraph
from engine.serve import Engine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "The lighthouse keeper climbed the stairs every evening, and lit the lamp before the fishing boats came home. "
    "One night the oil ran out. Say in one sentence what he could do.",
    "Why does water boil at a lower temperature on a mountain?",
]


def answers_of(engine, prompts, new_tokens, stop=None):
    answers, free = [[] for _ in prompts], len(engine.pages.free)
    engine.model.caches.fill_(torch.nan)
    for index, token in engine.generate(prompts, new_tokens, stop):
        answers[index].append(token)
    assert len(set(engine.pages.free)) == free
    return answers


def transformers_answers(llama, prompts, new_tokens):
    batches = [torch.tensor([prompt], device=llama.device) for prompt in prompts]
    texts = [llama.generate(each, max_new_tokens=new_tokens, do_sample=False)[0].tolist() for each in batches]
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


@pytest.fixture
def tiny(device):
    """With weights large enough that every key counts."""
    sizes = {"vocab_size": 97, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    config = LlamaConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.15, eos_token_id=None
    )
    return LlamaForCausalLM(config).eval().to(device)


def prompts_with_a_prefix(*lengths):
    prefix = torch.randint(97, (2 * PAGE_SIZE + 3,)).tolist()
    return [prefix + torch.randint(97, (length,)).tolist() for length in lengths]


def test_the_kernels_give_transformers_tokens(tiny, device):
    """More prompts than rows, in chunks, beside answers."""
    prompts, new_tokens = prompts_with_a_prefix(1, 30, 13), 40 if device.type == "cuda" else 3
    engine = Engine(tiny, max_requests=2, max_length=112, step_tokens=48, backend="triton")
    assert answers_of(engine, prompts, new_tokens) == transformers_answers(tiny, prompts, new_tokens)
    assert engine.shared_tokens == 4 * PAGE_SIZE
    assert isinstance(engine.decode, DecodeGraph) == (device.type == "cuda")


def test_the_kernels_evict_from_an_fp8_cache_as_the_reference_does(tiny, device):
    prompts, settings = prompts_with_a_prefix(28), {"max_length": 112, "fp8": True, "keep_pages": 3, "step_tokens": 63}
    new_tokens = 20 if device.type == "cuda" else 3
    found, expected = (
        answers_of(Engine(tiny, **settings, backend=b), prompts, new_tokens) for b in ("triton", "torch")
    )
    assert found == expected


def test_eviction_keeps_the_page_with_the_most_attention(tiny):
    engine, (prompt,) = Engine(tiny, keep_pages=4, backend="torch"), prompts_with_a_prefix(6 * PAGE_SIZE)
    tiny.set_attn_implementation("eager")
    maps = tiny(torch.tensor([prompt], device=tiny.device), output_attentions=True).attentions
    by_page = sum(each[0, :, -1, : 7 * PAGE_SIZE].sum(0) for each in maps).view(7, PAGE_SIZE).sum(1)
    order, tokens = engine.pages.free[::-1], engine.generate([prompt], 2)
    next(tokens)
    kept = [column for column in range(9) if order[column] not in engine.pages.free]
    assert kept == [0, 1 + int(by_page[1:].argmax()), 7, 8]
    tokens.close()
    assert len(engine.pages.free) == len(order)


@pytest.mark.parametrize(("prompts", "new_tokens"), [([[]], 1), ([[1]], 0), ([[1], [1] * 30], 3)])
def test_prompts_that_do_not_fit_are_refused(prompts, new_tokens, tiny):
    with pytest.raises(ValueError, match="may have 32 together"):
        next(Engine(tiny, max_length=32, backend="torch").generate(prompts, new_tokens))


@pytest.mark.pretrained
def test_smollm2_answers_as_in_transformers(device):
    """The interpreter would take 20 seconds for each step, so a CPU runs the references."""
    llama, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOLLM2),
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    settings = {
        "max_requests": 2,
        "max_length": 128,
        "step_tokens": 40,
        "backend": "triton" if device.type == "cuda" else "torch",
    }
    engine, stop = Engine(llama.to(device), **settings), tokenizer.eos_token_id
    assert answers_of(engine, prompts, 12, stop) == transformers_answers(llama, prompts, 12)
    assert engine.shared_tokens == 2 * PAGE_SIZE


@pytest.mark.pretrained
def test_the_command_streams_answers_from_an_evicted_fp8_cache():
    command = [sys.executable, "-m", "engine", "--fp8", "--keep-pages=4", "--new-tokens=9", QUESTIONS[1], QUESTIONS[0]]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    text = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert re.fullmatch(
        r"> The lighthouse.*\n.+\n> What is.*\n.*Paris.*\n[\d.]+ tokens per second; 16 prompt .*\n", text
    )
