"""The packages, and what a release tag such as `kv-copy-v0.2.0` names, if its version and changelog agree."""

import re
from pathlib import Path

PACKAGES_FOLDER = Path(__file__).resolve().parent.parent
PACKAGES = ["kv-copy", "nsa-index-cache", "sparse-pagetable", "triton-attn-unfused", "conv1d-varlen-states"]


def version_of(folder):
    (module,) = folder.glob("src/*/__init__.py")
    return re.search(r'^__version__ = "(.*)"$', module.read_text("utf-8"), re.MULTILINE)[1]


def release_of(tag, packages_folder=PACKAGES_FOLDER):
    """The package's name, and the changelog's entry for this version."""
    package, _, version = tag.rpartition("-v")
    if package not in PACKAGES:
        raise ValueError(f"a tag must be PACKAGE-vVERSION for one of {', '.join(PACKAGES)}, got {tag!r}")
    folder = packages_folder / package
    if version != version_of(folder):
        raise ValueError(f"the tag says {version}, but {package}'s __version__ is {version_of(folder)}")
    _, *sections = re.split(r"^## ", (folder / "CHANGELOG.md").read_text("utf-8"), flags=re.MULTILINE)
    heading, _, notes = (sections or [""])[0].partition("\n")
    if heading.strip() != version or not notes.strip():
        raise ValueError(f"{package}'s CHANGELOG.md must start with '## {version}' and a list of its changes")
    return package, notes.strip() + "\n"
