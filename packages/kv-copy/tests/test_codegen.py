import pytest
import torch

import kv_copy
from testkit.compiler_rules import assert_wide_copies

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("row", [(8, 128), (1, 576), (2, 80)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_rows_move_16_bytes_at_a_time(row, dtype, offline):
    driver, cache, slots = offline(), torch.zeros(4, 16, *row, dtype=dtype), torch.arange(3)
    rows = kv_copy.gather(cache, slots, paged=True)
    assert_wide_copies(driver)
    kv_copy.scatter_kv(cache, cache.clone(), slots, rows, rows, paged=True)
    assert_wide_copies(driver)
