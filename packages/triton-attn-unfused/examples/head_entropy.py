"""Find the most focused and the most diffuse heads of SmolLM2 over a long text, without storing an attention map."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

from triton_attn_unfused import row_stats
from triton_attn_unfused.transformers import intercept, register

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a file to read; by default, Python's own help pages")
parser.add_argument("--tokens", type=int, default=8192)
options = parser.parse_args()

register()
name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained(name, attn_implementation="triton_unfused", dtype=torch.float32).to(device)
text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(text, truncation=True, max_length=options.tokens, return_tensors="pt").input_ids.to(device)
entropy = torch.zeros(model.config.num_hidden_layers, model.config.num_attention_heads, device=device)


def measure(call):
    _, of_each_query, _ = row_stats(call.q, call.k, **call.options)
    entropy[call.layer] = of_each_query.mean((0, 2))


with torch.no_grad(), intercept(model, measure):
    model(tokens, use_cache=False)

uniform = torch.arange(1, tokens.shape[1] + 1).log().mean()
print(f"Mean entropy over {tokens.shape[1]} tokens, in nats. Uniform attention would have {uniform:.2f}.")
ranked = [divmod(index, entropy.shape[1]) for index in entropy.flatten().argsort().tolist()]
for title, heads in ("Most focused", ranked[:5]), ("Most diffuse", ranked[:-6:-1]):
    print(f"{title}:", ", ".join(f"head {layer}.{head} {entropy[layer, head]:.2f}" for layer, head in heads))
