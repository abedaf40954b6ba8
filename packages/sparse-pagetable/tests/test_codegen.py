import pytest
import torch

from sparse_pagetable import compat
from testkit.compiler_rules import assert_wide_copies

pytestmark = pytest.mark.compiler


def test_prefill_of_64_requests_is_one_launch_of_wide_loads(offline):
    driver, table = offline(), torch.zeros(64, 100, dtype=torch.int32)
    compat.transform_index_page_table_prefill(table, torch.zeros(192, 2048, dtype=torch.int32), [3] * 64)
    assert len(driver.launches) == 1
    assert_wide_copies(driver)
