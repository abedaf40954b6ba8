"""Copy `_runtime/` into every package, or with `--check` fail if a copy differs.

No package may depend on a sibling, and a committed copy is the one way of sharing code that works in sdists,
editable installs and git installs alike.
"""

import sys
from pathlib import Path

HEADER = "# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.\n"


def sync(packages: Path, *, write: bool) -> list[Path]:
    """Return the copies that are wrong, missing or left over, after mending them if `write`."""
    wanted = {path.name: HEADER + path.read_text() for path in (packages / "_shared" / "_runtime").glob("*.py")}
    stale = []
    for module in sorted(packages.glob("*/src/*/__init__.py")):
        folder = module.parent / "_runtime"
        found = {path.name: path.read_text() for path in folder.glob("*.py")}
        stale += [folder / name for name in sorted(wanted | found) if wanted.get(name) != found.get(name)]
    for path in stale if write else []:
        if path.name in wanted:
            path.parent.mkdir(exist_ok=True)
            path.write_text(wanted[path.name])
        else:
            path.unlink()
    return stale


if __name__ == "__main__":
    checking = "--check" in sys.argv
    paths = sync(Path(__file__).resolve().parent.parent, write=not checking)
    if checking and paths:
        sys.exit("Out of date; run `nox -s sync`:\n" + "\n".join(map(str, paths)))
    print(f"{len(paths)} generated files were out of date")
