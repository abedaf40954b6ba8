"""Cut SmolLM2's KV cache after a prompt, by the scores of SnapKV and of H2O, and see which answers survive."""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from triton_attn_unfused import key_mass
from triton_attn_unfused.transformers import intercept, register

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", type=int, default=64, help="how many tokens each key head keeps")
parser.add_argument("--window", type=int, default=16, help="how many of the last queries vote in SnapKV")
options = parser.parse_args()
if not 0 < options.window <= options.budget:
    parser.error("--window must be from 1 to --budget")

register()
settings = {"attn_implementation": "triton_unfused", "dtype": torch.float32}
name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, **settings).to(device).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(name)
filler = "The tide came in, the gulls flew over the harbour, and the boats went out again. " * 6
text = f"{filler}The password of the lighthouse is 729. {filler}The password of the lighthouse is"
prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)
length = prompt.shape[1]
scores = {"SnapKV": {}, "H2O": {}}


def score(call):
    """Sum each key's probability over the last queries, or over all, and then over the heads that share the key."""
    for method, q in ("SnapKV", call.q[:, -options.window :]), ("H2O", call.q):
        mass = key_mass(q, call.k, **call.options)
        scores[method][call.layer] = mass.unflatten(1, (call.k.shape[2], -1)).sum(2)


def evicted(cache, layer_scores, recent, pool=1):
    """Keep the `recent` last tokens, and fill the budget with the best of the rest. Pooling keeps their neighbours."""
    cache = copy.deepcopy(cache)
    for index, layer in enumerate(cache.layers):
        ranks = layer_scores[index].clone()
        ranks[..., :-recent] = torch.max_pool1d(ranks[..., :-recent], pool, stride=1, padding=pool // 2)
        ranks[..., -recent:] = torch.inf
        kept = ranks.topk(min(options.budget, length)).indices.sort().values[..., None]
        layer.keys, layer.values = layer.keys.take_along_dim(kept, 2), layer.values.take_along_dim(kept, 2)
    return cache


def step(tokens, start, cache):
    """A cache that is shorter than the text cannot tell the model the positions."""
    positions = torch.arange(start, start + tokens.shape[1], device=device)[None]
    return model(tokens, None, positions, cache, logits_to_keep=1).logits.argmax(2)


def answer(cache):
    tokens = [first_token]
    for position in range(length, length + 3):
        tokens.append(step(tokens[-1], position, cache))
    return tokenizer.decode(torch.cat(tokens, 1)[0])


full = DynamicCache()
with intercept(model, score):
    first_token = step(prompt, 0, full)
caches = {
    "whole cache": full,
    "SnapKV": evicted(full, scores["SnapKV"], recent=options.window, pool=7),
    "H2O": evicted(full, scores["H2O"], recent=(options.budget + 1) // 2),
}
answers = {}
for method, cache in caches.items():
    kept = cache.get_seq_length()
    answers[method] = answer(cache)
    print(f"{method}, {kept} of {length} tokens: {answers[method]!r}")
