"""Break a copy of a package's kernels in one place at a time, and fail if the tests on a CPU do not notice.

Each mutant lacks one bounds mask, one 64-bit cast or one stride. Those that no such test can notice are listed, with
the reason, in the package's `tests/unnoticed_mutants.txt`. A line there fails too, if its mutant is caught or is gone.
"""

import argparse
import ast
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from copy import copy
from pathlib import Path
from typing import NamedTuple

from release import PACKAGES_FOLDER

SECONDS_PER_RUN = 900  # a mutant may loop forever


class Mutant(NamedTuple):
    name: str
    kind: str
    path: Path
    function: str
    source: str


def _broken(node):
    """The kind of fault that this expression can be given, and the expression with it."""
    if isinstance(node, ast.Call):
        if any(keyword.arg == "mask" for keyword in node.keywords):
            unmasked = copy(node)
            unmasked.keywords = [keyword for keyword in node.keywords if keyword.arg not in ("mask", "other")]
            return "mask", unmasked
        if getattr(node.func, "attr", None) == "to" and ast.unparse(node.args[0]) == "tl.int64":
            return "cast", node.func.value
        if ast.unparse(node.func) == "tl.cast" and ast.unparse(node.args[1]) == "tl.int64":
            return "cast", node.args[0]
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
    if is_product and re.fullmatch(r"(?i)(aligned\()?[\w.]*strides?\b.*", ast.unparse(node.right)):
        return "stride", node.left
    return None


def mutants_of(path):
    lines, seen = path.read_text().splitlines(keepends=True), Counter()
    for function in ast.parse("".join(lines)).body:
        if not any("triton.jit" in ast.unparse(each) for each in getattr(function, "decorator_list", [])):
            continue
        for node in ast.walk(function):
            if broken := _broken(node):
                kind, replacement = broken
                before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
                name = f"{kind} in {path.stem}.{function.name}: {ast.unparse(node)}"
                seen[name] += 1
                name += f" ({seen[name]})" * (seen[name] > 1)
                yield Mutant(name, kind, path, function.name, f"{before}({ast.unparse(replacement)}){after}")


def mutants_in(source_folder):
    """Gluon kernels are left out, since they need a GPU."""
    for path in sorted([*source_folder.glob("*/_kernels/**/*.py"), *source_folder.glob("*/_runtime/device_*.py")]):
        if "experimental import gluon" not in path.read_text():
            yield from mutants_of(path)


class _Observer:
    """A pytest plugin that notes which Triton functions each test runs, and puts the tests in a given order."""

    def __init__(self, output, order):
        self.output, self.order, self.functions = output, order, set()

    def pytest_sessionstart(self):
        from triton.runtime.interpreter import InterpretedFunction

        def rewrite(function, original=InterpretedFunction.rewrite):
            self.functions.add(f"{Path(function.fn.__code__.co_filename).stem}.{function.fn.__name__}")
            return original(function)

        InterpretedFunction.rewrite = rewrite

    def pytest_collection_modifyitems(self, items):
        if self.order is not None:
            by_id = {item.nodeid: item for item in items}
            items[:] = [by_id[test] for test in self.order]

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            entry = {"id": report.nodeid, "seconds": report.duration, "large": "large" in report.keywords}
            with self.output.open("a") as file:
                print(json.dumps(entry | {"functions": sorted(self.functions)}), file=file)
            self.functions.clear()


def _run_tests(package, scratch, order=None):
    """pytest's exit status, and the tests that ran. A forked process imports the kernels anew, but not torch."""
    import pytest

    output = scratch / "tests.jsonl"
    output.write_text("")
    if not (child := os.fork()):
        signal.alarm(SECONDS_PER_RUN)
        os.dup2(os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        options = ["-x", "--tb=line", "--kernels-only", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
        status = pytest.main([str(PACKAGES_FOLDER / package), *options], [_Observer(output, order)])
        sys.stdout.flush()
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status, [json.loads(line) for line in output.read_text().splitlines()]


def try_mutants(package, text, scratch):
    """Whether each was caught, by name."""
    shutil.copytree(PACKAGES_FOLDER / package / "src", scratch / "src", ignore=shutil.ignore_patterns("__pycache__"))
    sys.path.insert(0, str(scratch / "src"))
    status, tests = _run_tests(package, scratch)
    if status:
        sys.exit(f"The tests fail with no mutant:\n{(scratch / 'log').read_text()}")
    catches, tried = Counter(), {}
    for mutant in [each for each in mutants_in(scratch / "src") if text in each.name]:
        near = [test for test in tests if f"{mutant.path.stem}.{mutant.function}" in test["functions"]]
        if not near and mutant.path.parent.name == "_runtime":  # another package's to test
            continue
        # Only a large tensor shows a missing cast. The tests that caught most so far go first, then the quickest.
        near = [test for test in near if test["large"] or mutant.kind != "cast"]
        near.sort(key=lambda test: (-catches[test["id"]], "stepped" not in test["id"], test["seconds"]))
        original = mutant.path.read_text()
        mutant.path.write_text(mutant.source)
        status, ran = _run_tests(package, scratch, [test["id"] for test in near]) if near else (0, [])
        mutant.path.write_text(original)
        if status > 1:  # neither a failed test nor a signal
            sys.exit(f"pytest could not try {mutant.name}:\n{(scratch / 'log').read_text()}")
        catches.update(test["id"] for test in ran[-1:] if status)
        tried[mutant.name] = bool(status)
        print("caught   " if status else "UNNOTICED", mutant.name, flush=True)
    print(f"{package}: the tests caught {sum(tried.values())} of {len(tried)} mutants")
    return tried


def excused_mutants(package):
    lines = (PACKAGES_FOLDER / package / "tests" / "unnoticed_mutants.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def complaints(caught, excused):
    unnoticed = {name for name in caught if not caught[name]}
    return [
        *(f"no test notices: {name}" for name in sorted(unnoticed - excused)),
        *(f"stale excuse: {name}" for name in sorted(excused - unnoticed)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package")
    parser.add_argument("-k", default="", metavar="TEXT", help="only mutants whose name holds this")
    options = parser.parse_args()
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    import torch._dynamo  # noqa: F401  once, for all the forks

    sys.dont_write_bytecode = True  # which could outlive a mutant of the same size
    with tempfile.TemporaryDirectory() as scratch:
        caught = try_mutants(options.package, options.k, Path(scratch))
    if found := complaints(caught, {name for name in excused_mutants(options.package) if options.k in name}):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
