"""The dense workloads, then the paged ones, then the sparse ones."""

import runpy
from pathlib import Path

PARTS = [runpy.run_path(str(Path(__file__).with_name(name))) for name in ("dense.py", "paged.py", "sparse.py")]


def workloads():
    for part in PARTS:
        yield from part["workloads"]()


def host_workloads():
    for part in PARTS:
        yield from part["host_workloads"]()
