"""Run nox with nothing installed but Python: `python .ci/bootstrap.py -s tests`. Arguments go to nox."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ["nox>=2025.5.1", "uv>=0.8"]


def main() -> int:
    home = ROOT / ".nox" / "bootstrap"
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    stamp, wanted = home / "installed", f"{sys.executable} {TOOLS}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing nox and uv into {home}", flush=True)
        venv.create(home, clear=True, with_pip=True, symlinks=os.name != "nt")
        subprocess.run([scripts / "python", "-m", "pip", "install", "--quiet", *TOOLS], check=True)
        stamp.write_text(wanted)
    return subprocess.run([scripts / "python", "-m", "nox", *sys.argv[1:]], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
