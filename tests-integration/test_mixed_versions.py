"""Packages of different releases carry different copies of the shared code, and must work in one process."""

import os
import re
import shutil
import sys
from pathlib import Path

import sparse_pagetable
from testkit.readme import run_python

CODE = """
import sys, kv_copy, sparse_pagetable
from pipeline.__main__ import main
assert sparse_pagetable.__version__ == "9.0.0" != kv_copy.__version__
assert [hasattr(each._runtime.operation, "Operation") for each in (kv_copy, sparse_pagetable)] == [True, False]
sys.exit(main("--requests 2 --context 12 --steps 2 --top-k 4 --heads 2 --index-heads 4 --page-size 4".split()))
"""


def test_the_pipeline_runs_with_one_package_from_a_release_whose_shared_code_differs(tmp_path):
    later = tmp_path / "sparse_pagetable"
    shutil.copytree(Path(sparse_pagetable.__file__).parent, later, ignore=shutil.ignore_patterns("__pycache__"))
    for path in later.rglob("*.py"):
        source = re.sub(r"\b(Operation|Launch|Plan|Result|wait_for_earlier_kernels)\b", r"\1_later", path.read_text())
        path.write_text(re.sub(r'__version__ = ".*"', '__version__ = "9.0.0"', source))
    path = os.pathsep.join([str(tmp_path), *map(os.path.abspath, filter(None, sys.path))])
    process = run_python(CODE, PYTHONPATH=path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(" triton ") == 8
