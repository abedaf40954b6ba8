"""Today's packages against the first release, which is read from git's history.

Packages of different releases carry different copies of the shared code, and must work in one process.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import kv_copy
import nsa_index_cache
import triton_attn_unfused
from release import PACKAGES, PACKAGES_FOLDER, version_of
from testkit.buffers import assert_same_bits
from testkit.readme import run_python

FIRST_RELEASE = "9cd5958"
pytestmark = pytest.mark.history

# The first release's pipeline stands for a program that a user wrote against it.
RUN_PIPELINE = """
from importlib import import_module
from pipeline.__main__ import main
sizes = "--requests 2 --context 6 --steps 1 --top-k 4 --heads 2 --index-heads 2 --page-size 4"
assert main(f"--path both --backend triton {{sizes}}".split()) == 0
assert {{name: import_module(name.replace("-", "_")).__version__ for name in {versions}}} == {versions}
"""
WRITE_CACHES = """
import torch, kv_copy, nsa_index_cache, triton_attn_unfused
assert kv_copy.__version__ == nsa_index_cache.__version__ == triton_attn_unfused.__version__ == "0.1.0"
torch.manual_seed(0)
x = (torch.randn(100, 576) * torch.logspace(-6, 3, 100)[:, None]).bfloat16()
slots, q = torch.randperm(128)[:100], torch.randn(1, 2, 576).bfloat16() / 100
pages, rows = nsa_index_cache.allocate(2), torch.zeros(128, 1, 656, dtype=torch.uint8)
nsa_index_cache.quantize_store(pages, slots, x[:, :128])
kv_copy.scatter_mla_fp8(rows, slots, x[:, :512], x[:, 512:])
keys, values = nsa_index_cache.gather(pages, torch.arange(2), 128), kv_copy.gather_mla_fp8(rows, slots)
out, _ = triton_attn_unfused.sparse_attention(q, rows, rows, slots[None, 50:70])
torch.save([x, slots, q, pages, rows, *keys, values, out], {path!r})
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=PACKAGES_FOLDER.parent)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def run_with(code, folders, *others):
    path = os.pathsep.join(map(str, [*(Path(folder, "src") for folder in folders), *others]))
    process = run_python(code, PYTHONPATH=path)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("upgraded", [*([package] for package in PACKAGES), PACKAGES], ids="+".join)
def test_the_first_releases_pipeline_runs_with_these_packages_upgraded(upgraded, first_release):
    folders = {name: (PACKAGES_FOLDER if name in upgraded else first_release / "packages") / name for name in PACKAGES}
    versions = {name: version_of(folder) for name, folder in folders.items()}
    run_with(RUN_PIPELINE.format(versions=versions), folders.values(), first_release / "tests-integration")


@pytest.fixture(scope="module")
def stored(first_release):
    path = first_release / "caches.pt"
    run_with(WRITE_CACHES.format(path=str(path)), [first_release / "packages" / name for name in PACKAGES])
    return torch.load(path)


def test_caches_of_the_first_release_are_read_and_written_alike(stored, backend, device):
    x, slots, q, pages, rows, keys, scales, values, out = (each.to(device) for each in stored)
    read = nsa_index_cache.gather(pages, torch.arange(2, device=device), 128, backend=backend)
    for today, then in zip(read, (keys, scales), strict=True):
        assert_same_bits(today, then)
    assert_same_bits(kv_copy.gather_mla_fp8(rows, slots, backend=backend), values)
    attended, _ = triton_attn_unfused.sparse_attention(q, rows, rows, slots[None, 50:70], backend=backend)
    torch.testing.assert_close(attended, out, atol=2e-2, rtol=2e-2)

    new_pages, new_rows = torch.zeros_like(pages), torch.zeros_like(rows)
    nsa_index_cache.quantize_store(new_pages, slots, x[:, :128], backend=backend)
    kv_copy.scatter_mla_fp8(new_rows, slots, x[:, :512], x[:, 512:], backend=backend)
    assert_same_bits(new_pages, pages)
    assert_same_bits(new_rows, rows)
