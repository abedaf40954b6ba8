"""Turn the committed results into the READMEs' tables and the chart. `--check` fails if a table is out of date."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RESULTS = ROOT / "docs" / "results"
PACKAGES = ["kv-copy", "nsa-index-cache", "sparse-pagetable", "triton-attn-unfused", "conv1d-varlen-states"]
# Each suite's folder, which holds benchmarks/workloads.py, and the page that shows its figures.
SUITES = {package: (f"packages/{package}", f"packages/{package}/README.md") for package in PACKAGES}
SUITES["pipeline"] = "tests-integration", "docs/pipeline.md"


def _time(microseconds):
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:#.3g}"


def _verdict(text, ratio, limit):
    return text if ratio <= limit else f"**missed: {text}**"


def _verdicts(row):
    for against, limit in row["targets"].items():
        ratio = row["ours"] / (row["peers"] | row)[against]
        if against in row["peers"]:
            text = f"{1 / ratio:.2f} x as fast as {against} (at least {1 / limit:.2f})"
        else:
            text = f"{ratio:.2f} x {against} (at most {limit:.2f})"
        yield _verdict(text, ratio, limit)
    if memory := row.get("memory"):
        yield _verdict("peak memory {ratio:.2f} x results (at most {limit:.2f})".format(**memory), **memory)


def _markdown(columns):
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _machine(results):
    return f"{results['gpu']}, torch {results['torch']}, Triton {results['triton']}"


def _peers(row):
    return ", ".join(f"{name} {_time(time)}" for name, time in sorted(row["peers"].items(), key=lambda item: item[1]))


def table(results):
    rows = results["rows"]
    text = f"Device time in µs on {_machine(results)}.\n\n" + _markdown(
        {
            "workload": [row["name"] for row in rows],
            "ours": [_time(row["ours"]) for row in rows],
            "peers": [_peers(row) for row in rows],
            "copy": [_time(row["copy"]) if "copy" in row else "" for row in rows],
            "ratio (target)": ["; ".join(_verdicts(row)) for row in rows],
        }
    )
    if hosts := results["host_rows"]:
        add = f"`torch.add(out=)` takes {_time(hosts[0]['add'])}"
        text += f"\nHost time in µs to issue an eager call at decode size, with every check on. {add}.\n\n" + _markdown(
            {
                "call": [row["name"] for row in hosts],
                "ours": [_time(row["ours"]) for row in hosts],
                "peers": [_peers(row) for row in hosts],
                "ratio (target)": ["; ".join(_verdicts(row)) for row in hosts],
            }
        )
    return text


def _speedup(row):
    return min(row["peers"].values()) / row["ours"]


def summary(all_results):
    ranges, met = [], []
    for results in all_results.values():
        speedups = [_speedup(row) for row in results["rows"]]
        ranges.append(f"{min(speedups):.2f} to {max(speedups):.2f} x")
        verdicts = [verdict for row in results["rows"] + results["host_rows"] for verdict in _verdicts(row)]
        met.append(
            f"{sum('missed' not in verdict for verdict in verdicts)} of {len(verdicts)}" if verdicts else "none set"
        )
    machines = "; ".join(sorted({_machine(results) for results in all_results.values()}))
    links = [f"[{suite}]({SUITES[suite][1]}#speed)" for suite in all_results]
    columns = {"workloads": links, "speed against the fastest peer": ranges, "targets met": met}
    return f"Over all workloads, on {machines}:\n\n{_markdown(columns)}"


def draw_chart(all_results, path):
    from matplotlib.figure import Figure

    count = sum(len(results["rows"]) for results in all_results.values())
    figure = Figure(figsize=(10, 1.2 + 0.24 * count), layout="constrained")
    axes = figure.subplots()
    for suite, results in all_results.items():
        names = [row["name"].replace("`", "") for row in results["rows"]]
        speedups = [_speedup(row) for row in results["rows"]]
        bars = axes.barh(names, [speedup - 1 for speedup in speedups], left=1, label=suite)
        axes.bar_label(bars, [f"{speedup:.2f}" for speedup in speedups], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed relative to the fastest peer (above 1 is faster)", ylim=(count - 0.4, -0.6))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.tick_params(labelsize=8)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


def main():
    all_results = {suite: json.loads((RESULTS / f"{suite}.json").read_text()) for suite in SUITES}
    figures = {ROOT / page: table(all_results[suite]) for suite, (_, page) in SUITES.items()}
    figures[ROOT / "README.md"] = summary(all_results)
    for path, text in figures.items():
        before, found, after = re.split(r"(?s)(?<=<!-- figures -->\n)(.*)(?=<!-- end -->)", path.read_text("utf-8"))
        if "--check" not in sys.argv:
            path.write_text(f"{before}{text}\n{after}", "utf-8")
        elif found != f"{text}\n":
            sys.exit(f"The figures in {path} are out of date; run `nox -s report`.")
    if "--check" not in sys.argv:
        draw_chart(all_results, ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
