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


def test_fp8_rows_move_16_bytes_at_a_time(offline):
    driver, slots, rows = offline(), torch.arange(3), torch.zeros(3, 576, dtype=torch.bfloat16)
    kv_copy.scatter(torch.zeros(4, 576).to(torch.float8_e4m3fn), slots, rows, scale=0.5)
    assert_wide_copies(driver)
    kv_copy.scatter_mla(rows.clone(), slots, *rows.split(512, 1))
    assert_wide_copies(driver)
    kv_copy.scatter_mla_fp8(torch.zeros(4, 656, dtype=torch.uint8), slots, *rows.split(512, 1))
    assert_wide_copies(driver, word_loads=1, word_stores=2)  # a scale, and a thread's share of the rope


def test_a_narrow_copy_is_noticed_beside_a_wide_one(offline):
    driver, cache = offline(), torch.zeros(4, 8, 128, dtype=torch.bfloat16)
    misaligned = torch.zeros(3, 8, 129, dtype=torch.bfloat16)[..., 1:]
    kv_copy.scatter_kv(cache, cache.clone(), torch.arange(3), cache[:3].clone(), misaligned)
    with pytest.raises(AssertionError, match="fewer than 16 bytes"):
        assert_wide_copies(driver)


def test_float_scales_share_one_kernel(offline):
    driver, cache = offline(), torch.zeros(4, 16).to(torch.float8_e4m3fn)
    for scale in (0.5, 1, 16.0):
        kv_copy.scatter(cache, torch.arange(3), torch.zeros(3, 16), scale=scale)
    assert [each for launch in driver.launches for each in launch.arguments if type(each) is float] == [0.5, 1, 16]
    assert driver.kernel_count() == 1


def test_the_most_caches_move_in_one_launch_of_wide_copies(offline):
    driver, caches = offline(), torch.zeros(448, 4, 128, dtype=torch.bfloat16).unbind()
    kv_copy.move(caches, torch.arange(2), torch.arange(2, 4), disjoint=True)
    assert len(driver.launches) == 1
    assert_wide_copies(driver)
