"""Turn the committed results into the docs' tables and the chart. `--check` fails if a table is out of date."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from benchkit.headlines import HEADLINES
from release import PACKAGES

ROOT = Path(__file__).resolve().parents[3]
RESULTS = ROOT / "docs" / "results"
# Each suite's folder, which holds benchmarks/workloads.py.
SUITES = {package: ROOT / "packages" / package for package in PACKAGES} | {"pipeline": ROOT / "tests-integration"}
NEW_SIZE_LIMIT = 2.0  # as a multiple of a repeat
LONGEST_CALL = 5000  # microseconds, after `precompile`
LEVEL = 1.03  # as a multiple of a peer's time; runs differ by about this much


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
    if sweep := row.get("sweep"):
        ratio = sweep["new_size"] / row["ours"]
        yield _verdict(f"new size {ratio:.2f} x repeat (at most {NEW_SIZE_LIMIT:.2f})", ratio, NEW_SIZE_LIMIT)
        if sweep["longest"] > LONGEST_CALL or sweep["new_kernels"] or sweep["new_plans"]:
            text = (
                "a call took {longest:,.0f} µs, with {new_kernels} new kernels and {new_plans} new plans in the sweep"
            )
            yield f"**missed: {text.format(**sweep)}**"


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
        text += f"\nHost time in µs to issue an eager call, with every check on. {add}.\n\n" + _markdown(
            {
                "call": [row["name"] for row in hosts],
                "repeat": [_time(row["ours"]) for row in hosts],
                "new size": [_time(row["sweep"]["new_size"]) for row in hosts],
                "longest of 5,000 sizes": [_time(row["sweep"]["longest"]) for row in hosts],
                "peers (repeat)": [_peers(row) for row in hosts],
                "ratio (target)": ["; ".join(_verdicts(row)) for row in hosts],
            }
        )
    return text


def _fastest_peer(row, among=""):
    return min((name for name in row["peers"] if name.startswith(among)), key=row["peers"].get)


def _speedup(row):
    return row["peers"][_fastest_peer(row)] / row["ours"]


def _range(rows):
    return " to ".join(dict.fromkeys(f"{bound(map(_speedup, rows)):.2f}" for bound in (min, max))) + " x"


def _largest_loss(operation, rows):
    row = min(rows, key=_speedup)
    workload = row["name"].replace(operation.partition(",")[0], "").strip(", ")
    return f"to {_fastest_peer(row)}: {' '.join(workload.split())}" if _speedup(row) * LEVEL < 1 else ""


def _package_summary(results):
    rows = defaultdict(list)
    for row in (row for row in results["rows"] if row["peers"]):
        rows[row["operation"]].append(row)
    columns = {
        "operation": list(rows),
        "speed against the fastest peer": list(map(_range, rows.values())),
        "fastest peers": ["; ".join(sorted({_fastest_peer(row) for row in each})) for each in rows.values()],
        "largest loss": [_largest_loss(*pair) for pair in rows.items()],
    }
    return f"On {_machine(results)}, over all workloads. Above 1 x, ours is faster.\n\n{_markdown(columns)}"


def _headline_times(all_results):
    """Ours and the peer's, for each headline."""
    for headline in HEADLINES:
        (row,) = (row for row in all_results[headline.suite]["rows"] if row["name"] == headline.workload)
        yield headline, row["ours"], row["peers"][_fastest_peer(row, headline.among)]


def _summary(all_results):
    headlines, ours, theirs = zip(*_headline_times(all_results), strict=True)
    return _markdown(
        {
            "workload": [f"{each.label}: {each.sizes}" for each in headlines],
            "ours, µs": list(map(_time, ours)),
            "peer, µs": list(map(_time, theirs)),
            "peer": [each.peer for each in headlines],
        }
    )


def _figures(all_results):
    """Each generated text, with its page and the marker that it follows."""
    yield ROOT / "README.md", "figures", _summary(all_results)
    for suite, results in all_results.items():
        yield ROOT / "docs" / "benchmarks.md", f"figures of {suite}", table(results)
        if suite in PACKAGES:
            yield SUITES[suite] / "README.md", "figures", _package_summary(results)


def main():
    files = {suite: RESULTS / f"{suite}.json" for suite in SUITES}  # a new package may have none yet
    all_results = {suite: json.loads(file.read_text()) for suite, file in files.items() if file.exists()}
    for path, marker, text in _figures(all_results):
        before, found, after = re.split(
            rf"(?s)(?<=<!-- {marker} -->\n)(.*?)(?=<!-- end -->)", path.read_text("utf-8"), maxsplit=1
        )
        if "--check" not in sys.argv:
            path.write_text(f"{before}{text}\n{after}", "utf-8")
        elif found != f"{text}\n":
            sys.exit(f"The figures in {path} are out of date; run `nox -s report`.")
    if "--check" not in sys.argv:
        from benchkit.chart import draw_chart  # which needs matplotlib

        machines = "; ".join(sorted({_machine(results) for results in all_results.values()}))
        speedups = {(each.label, each.peer): theirs / ours for each, ours, theirs in _headline_times(all_results)}
        draw_chart(speedups, machines, ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
