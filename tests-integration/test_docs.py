import re

import pytest
import torch

from benchkit.report import ROOT
from testkit.readme import run_examples

PAGES = sorted(path for pattern in ("*.md", "docs/*.md", "packages/*/*.md") for path in ROOT.glob(pattern))


@pytest.mark.parametrize("page", ["docs/layouts.md", "docs/warm-up.md", "docs/drop-ins.md", "CONTRIBUTING.md"])
def test_examples_run(page):
    run_examples(ROOT / page, TRITON_INTERPRET="0" if torch.cuda.is_available() else "1")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [each.lower().replace(" ", "-") for each in headings]
