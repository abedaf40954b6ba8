"""Benchmark on this machine's GPU, beside the peers, and write a results file for each suite."""

import argparse
import json
import runpy
import subprocess
import sys
from pathlib import Path

import torch
import triton

from benchkit import peers, report
from benchkit.host import measure_host
from benchkit.measure import measure, measure_alone


def main():
    parser = argparse.ArgumentParser(prog="python -m benchkit", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="a package's name, or pipeline (default: all)")
    parser.add_argument("-k", default="", metavar="TEXT", help="only workloads whose name holds this")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write SUITE.json here (default: only print)")
    parser.add_argument("--alone", action="store_true", help="only our device times, to compare two Tritons")
    parser.add_argument("--commit", help="the commit to record (default: ask git)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(report.SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU.")

    describe = ["git", "describe", "--always", "--dirty"]
    run = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "commit": options.commit or subprocess.check_output(describe, cwd=report.ROOT, text=True).strip(),
        "peers": [] if options.alone else list(peers.FILES),
    }
    peers.fetch()
    for suite in options.suites or report.SUITES:
        torch.manual_seed(0)
        module = runpy.run_path(str(report.SUITES[suite] / "benchmarks" / "workloads.py"))
        workloads = (workload for workload in module["workloads"]() if options.k in workload.name)
        if options.alone:
            results = run | {"rows": list(map(measure_alone, workloads)), "host_rows": []}
        else:
            calls = [call for call in module["host_workloads"]() if options.k in call.name]
            results = run | {"rows": list(map(measure, workloads)), "host_rows": measure_host(calls)}
        print(f"{suite}\n\n{report.table(results)}", flush=True)
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
            (options.output / f"{suite}.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
