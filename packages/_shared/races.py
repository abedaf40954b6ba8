"""Read the report of compute-sanitizer's racecheck."""

import re
from pathlib import Path


def specialized_kernels() -> dict[str, str]:
    """The `file:line` of the `def` of each kernel in a file that calls `warp_specialize`."""
    return {
        found[1]: f"{path.name}:{number}"
        for path in Path(__file__).parents[1].glob("*/src/**/*.py")
        if "warp_specialize(" in (source := path.read_text("utf-8"))
        for number, line in enumerate(source.splitlines(), 1)
        if (found := re.match(r"def (\w+_kernel)\(", line))
    }


def errors_in(report: str) -> list[str]:
    """Each error, except races on the bytes with which `warp_specialize` gives its warps their work.

    Two barriers lie between those reads and writes, yet racecheck reports them even in a kernel of three lines. The
    reads are Triton's own code, so it puts them at the line of the kernel's `def`.
    """
    kernels = specialized_kernels()

    def is_tritons_own(error: str) -> bool:
        reads = re.findall(r"Read access at (\w+)\+\w+ in (\S+:\d+)", error)
        return bool(reads) and all(kernels.get(kernel) == Path(place).name for kernel, place in reads)

    errors = re.findall(r"========= (?!RACECHECK SUMMARY).*(?:Error|Race reported).*(?:\n=+ +and .*)*", report)
    counted = sum(map(int, re.findall(r"RACECHECK SUMMARY.*\((\d+) errors?", report)))
    unread = [f"racecheck counts {counted} errors, but its report shows {len(errors)}"] * (counted > len(errors))
    return [error for error in errors if not is_tritons_own(error)] + unread
