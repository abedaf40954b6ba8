"""Mamba2 and Qwen3-Next give their eager logits and gradients when switched over as the conv's README says."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from conv1d_varlen_states._engines import decode_op
from conv1d_varlen_states._varlen_conv1d import batched_conv1d_op, conv1d_gradient_op

README = Path(__file__).parent.parent / "packages" / "conv1d-varlen-states" / "README.md"
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
MAMBA2 = {"num_heads": 2, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 8}
QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8),
    **dict.fromkeys(
        ["linear_num_key_heads", "linear_num_value_heads", "num_attention_heads", "num_key_value_heads"], 2
    ),
    "intermediate_size": 16,
    "mlp_only_layers": [0, 1],
}


def train_and_generate(model, tokens):
    model.zero_grad()
    trained = model.train()(tokens, labels=tokens, use_cache=False)
    trained.loss.backward()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    generated = model.eval().generate(tokens, min_new_tokens=3, max_new_tokens=3, **options)
    return trained.logits, generated.logits, {name: each.grad.clone() for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "modeling", "settings"),
    [("mamba2", modeling_mamba2, MAMBA2), ("qwen3_next", modeling_qwen3_next, QWEN3_NEXT)],
    ids=["mamba2", "qwen3_next"],
)
def test_logits_and_gradients(kind, modeling, settings, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **settings)).to(device)
    tokens = torch.randint(3, 50, (2, 21), device=device)
    eager = train_and_generate(model, tokens)

    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        monkeypatch.setattr(modeling, name, None)  # which also puts it back afterwards
    (snippet,) = re.findall(r"(?ms)^```py\n(.*?)^```", README.read_text())
    exec(snippet.replace("qwen3_next", kind), {})
    operations = [batched_conv1d_op, conv1d_gradient_op, decode_op]
    for operation in operations:
        operation.forget()
    torch.testing.assert_close(train_and_generate(model, tokens), eager, atol=1e-4, rtol=1e-4)
    assert all(operation.planners for operation in operations)  # each ran as a kernel
