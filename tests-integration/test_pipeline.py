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
from testkit.readme import run_python

SMALL = [
    "--requests",
    "3",
    "--context",
    "24",
    "--steps",
    "2",
    "--top-k",
    "8",
    "--heads",
    "2",
    "--index-heads",
    "4",
    "--page-size",
    "4",
    "--chunk",
    "16",
]


def test_the_default_run_on_a_cpu_uses_the_kernels():
    path = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, filter(None, sys.path))])
    code = "import runpy; runpy.run_module('pipeline', run_name='__main__')"
    process = run_python(code, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(" triton ") == 8
    assert "decode: step 3 of 3" in process.stdout


@pytest.mark.parametrize("sizes", ["", "--page-size 1 --top-k 33", "--requests 10 --context 5 --chunk 3"])
def test_matches_the_dense_computation(sizes, backend, capsys):
    assert main([*SMALL, *sizes.split(), "--backend", backend]) == 0
    assert "Every stage matches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("package", "name", "argument", "stage"),
    [
        (conv1d_varlen_states, "last_states", 0, "save conv state"),
        (kv_copy, "scatter", 1, "write latents"),
        (nsa_index_cache, "store", 3, "write index keys"),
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
    assert main([*SMALL, "--backend", "torch"]) == 1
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
