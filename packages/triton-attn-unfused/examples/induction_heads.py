"""Find GPT-2's induction heads, then ablate them, and see that it can no longer continue a repeated sequence."""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from triton_attn_unfused import attention_with_probs
from triton_attn_unfused.transformers import intercept, register

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", help="the file to write")
parser.add_argument("--period", type=int, default=24, help="how many random tokens are repeated")
parser.add_argument("--threshold", type=float, default=0.3, help="the score from which a head is ablated")
options = parser.parse_args()

register()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="triton_unfused").to(device)
random = torch.Generator().manual_seed(0)
period = options.period
tokens = torch.randint(1000, 20000, (4, period), generator=random).repeat(1, 2).to(device)
scores = torch.zeros(model.config.n_layer, model.config.n_head, device=device)


@torch.no_grad()
def token_losses():
    log_probs = model(tokens).logits[:, :-1].log_softmax(2)
    return -log_probs.gather(2, tokens[:, 1:, None]).mean((0, 2))


def score(call):
    """An induction head looks at the token that came after the current one last time."""
    _, probs = attention_with_probs(call.q, call.k, call.v, **call.options)
    scores[call.layer] = probs[:, :, period:, 1:].diagonal(dim1=2, dim2=3).mean((0, 2))


def losses_without(heads):
    def ablate(call):
        _, probs = attention_with_probs(call.q, call.k, call.v, **call.options)
        return probs.masked_fill(heads[call.layer, :, None, None], 0)

    with intercept(model, ablate, layers=heads.any(1).nonzero()[:, 0]):
        return token_losses()


with intercept(model, score):
    losses = {"all heads": token_losses()}
induction = scores > options.threshold
# The control takes as many heads from each layer, those with the lowest scores.
control = scores.argsort(1).argsort(1) < induction.sum(1, keepdim=True)
losses["without induction heads"] = losses_without(induction)
losses["without as many others"] = losses_without(control)

print("Induction heads:", *(f"{layer}.{head}" for layer, head in induction.nonzero().tolist()))
figure = Figure(figsize=(8.4, 3.4), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=(1, 1.3))
figure.colorbar(left.imshow(scores.cpu().numpy(), cmap="Blues", vmin=0, vmax=1))
left.set(xlabel="head", ylabel="layer", title="Induction score")
for name, each in losses.items():
    print(f"Loss on the repeat, {name}: {each[period:].mean():.2f}")
    right.plot(range(1, 2 * period), each.tolist(), label=name)
right.set(xlabel="position", ylabel="loss", title=f"{period} random tokens, twice")
right.legend(loc="lower left", frameon=False, fontsize="small")
figure.savefig(options.picture, dpi=90)
