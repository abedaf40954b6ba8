"""triton-attn-unfused's examples for transformers do what they say, on pretrained models."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread

from tiny_models import forbid_matrices

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "packages" / "triton-attn-unfused"

pytestmark = pytest.mark.pretrained


@pytest.fixture(autouse=True)
def _as_on_a_users_cpu(monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._runtime.backend.interpreting", lambda: False)


@pytest.fixture
def run(monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return SimpleNamespace(**runpy.run_path(str(PACKAGE / "examples" / script)))

    return run


@torch.no_grad()
def eager_maps(model, tokens):
    model.set_attn_implementation("eager")
    return torch.cat(model.base_model(tokens, output_attentions=True).attentions)


@pytest.mark.parametrize("page", [PACKAGE / "README.md", ROOT / "docs" / "transformers.md"], ids=lambda page: page.name)
def test_the_examples(page):
    snippets = re.findall(r"(?ms)^```py\n(.*?)^```", page.read_text("utf-8"))
    assert snippets
    exec("".join(snippets), {})


def test_attention_map(run, tmp_path):
    drawn = run("attention_map.py", tmp_path / "map.png")
    assert drawn.tokens[drawn.probs[drawn.tokens.index("she")].argmax()] == "keeper"
    assert imread(tmp_path / "map.png").shape == imread(PACKAGE / "examples" / "attention_map.png").shape


def test_induction_heads(run, tmp_path):
    found = run("induction_heads.py", tmp_path / "heads.png")
    best = {divmod(index, 12) for index in found.scores.flatten().topk(5).indices.tolist()}
    assert best == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    whole, ablated, control = (each[found.period :].mean() for each in found.losses.values())
    assert max(whole, control) < 1 < 8 < ablated
    assert found.control.sum(1).tolist() == found.induction.sum(1).tolist()
    assert imread(tmp_path / "heads.png").shape == imread(PACKAGE / "examples" / "induction_heads.png").shape


def test_evict_cache(run, monkeypatch):
    forbid_matrices(monkeypatch)
    found = run("evict_cache.py")
    maps = eager_maps(found.model, found.prompt).unflatten(1, (3, 3))  # three heads share each key head
    for method, rows in ("SnapKV", maps[..., -16:, :]), ("H2O", maps):
        scores = torch.cat(list(found.scores[method].values()))
        torch.testing.assert_close(scores, rows.sum((2, 3)), atol=1e-3, rtol=1e-3)
        assert {layer.keys.shape[2] for layer in found.caches[method].layers} == {64 + 3}  # with the answer
    assert found.length > 4 * 64
    assert found.answers["whole cache"] == found.answers["SnapKV"] == " 729" != found.answers["H2O"]


def test_head_entropy(run, monkeypatch, capsys):
    forbid_matrices(monkeypatch)
    found = run("head_entropy.py", "--tokens", 384)
    expected = torch.special.entr(eager_maps(found.model, found.tokens)).sum(3).mean(2)
    torch.testing.assert_close(found.entropy, expected, atol=1e-3, rtol=1e-3)
    assert found.tokens.shape == (1, 384)
    assert "Most focused: head {}.{} ".format(*divmod(expected.argmin().item(), 9)) in capsys.readouterr().out
