"""Draw what each token of a sentence attends to, in one head of a pretrained model."""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer

from triton_attn_unfused.transformers import register

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", help="the file to write")
parser.add_argument("--sentence", default="The keeper lit the lamp because she saw a ship.")
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--layer", type=int, default=8)
parser.add_argument("--head", type=int, default=10)
options = parser.parse_args()

register(always_return_probs=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained(options.model, attn_implementation="triton_unfused").to(device)
inputs = AutoTokenizer.from_pretrained(options.model)(options.sentence, return_tensors="pt").to(device)
with torch.no_grad():
    probs = model(**inputs, output_attentions=True).attentions[options.layer][0, options.head]

tokens = inputs.tokens()
figure = Figure(figsize=(5.6, 4.8), layout="constrained")
axes = figure.subplots()
figure.colorbar(axes.imshow(probs.float().cpu(), cmap="Blues", vmin=0, vmax=1), label="probability")
axes.set_xticks(range(len(tokens)), tokens, rotation=90)
axes.set_yticks(range(len(tokens)), tokens)
axes.set(xlabel="key", ylabel="query", title=f"Layer {options.layer}, head {options.head}")
figure.savefig(options.picture, dpi=90)
