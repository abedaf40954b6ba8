import os
import sys
from pathlib import Path

import pytest
import torch

import conv1d_varlen_states
import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from pipeline.__main__ import main
from pipeline.batch import schedule
from testkit.readme import run_python

SMALL = "--requests 3 --context 24 --steps 2 --top-k 8 --heads 2 --index-heads 4 --page-size 4 --chunk 10"


def test_prompts_are_prefilled_in_chunks_while_others_decode():
    steps = [([list(run) for run in batch.positions], prompt) for batch, prompt in schedule([3, 4], steps=1, chunk=2)]
    assert steps == [([[0, 1], []], 2), ([[2], [0]], 2), ([[3], [1, 2]], 2), ([[], [3]], 1), ([[], [4]], 0)]


def test_the_default_run_on_a_cpu_uses_the_kernels():
    path = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, filter(None, sys.path))])
    code = "import runpy; runpy.run_module('pipeline', run_name='__main__')"
    process = run_python(code, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(" triton ") == 9
    assert "69 of 69 in all" in process.stdout


@pytest.mark.parametrize("sizes", ["", "--page-size 1 --top-k 33", "--requests 10 --context 5 --chunk 3"])
def test_matches_the_dense_computation(sizes, backend, capsys):
    assert main([*SMALL.split(), *sizes.split(), "--backend", backend]) == 0
    assert "Every stage matches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("package", "name", "argument", "stage"),
    [
        (conv1d_varlen_states, "causal_conv1d", 2, "convolve"),
        (kv_copy, "scatter_mla", 3, "write latents"),
        (nsa_index_cache, "quantize_store", 2, "write index keys"),
        (nsa_index_cache, "quantize", 0, "quantise queries"),
        (nsa_index_cache, "gather", 1, "gather index keys"),
        (sparse_pagetable, "lookup", 1, "look up chosen slots"),
        (kv_copy, "gather", 1, "gather latents"),
        (triton_attn_unfused, "attention", 2, "attend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_any_stage_fails_the_run(package, name, argument, stage, monkeypatch, capsys):
    function = getattr(package, name)

    def faulty(*arguments, **options):
        arguments = list(arguments)
        arguments[argument] = torch.roll(arguments[argument], 1, 0)
        return function(*arguments, **options)

    monkeypatch.setattr(package, name, faulty)
    assert main([*SMALL.split(), "--backend", "torch"]) == 1
    assert stage in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [("--help", 0, "--index-heads"), ("--top-k 0", 2, "positive integer"), ("--context 2", 2, "decode steps")],
)
def test_command_line(arguments, status, text, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())
