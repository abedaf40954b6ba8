import re

import pytest

from benchkit.report import ROOT
from testkit.readme import run_examples

PAGES = sorted(path for pattern in ("*.md", "docs/*.md", "packages/*/*.md") for path in ROOT.glob(pattern))


def test_the_layouts_example_runs():
    run_examples(ROOT / "docs" / "layouts.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [each.lower().replace(" ", "-") for each in headings]
