import pytest
import torch

from benchkit.report import ROOT
from testkit.readme import run_examples


@pytest.mark.parametrize("page", ["docs/layouts.md", "docs/warm-up.md", "docs/drop-ins.md", "CONTRIBUTING.md"])
def test_examples_run(page):
    run_examples(ROOT / page, TRITON_INTERPRET="0" if torch.cuda.is_available() else "1")
