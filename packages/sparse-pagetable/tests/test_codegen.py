import pytest
import torch

import sparse_pagetable
from sparse_pagetable import compat
from testkit.compiler_rules import assert_wide_copies
from testkit.sass import disassemble

pytestmark = pytest.mark.compiler


def test_prefill_of_64_requests_is_one_launch_of_wide_loads(offline):
    driver, table = offline(), torch.zeros(64, 100, dtype=torch.int32)
    compat.transform_index_page_table_prefill(table, torch.zeros(192, 2048, dtype=torch.int32), [3] * 64)
    assert len(driver.launches) == 1
    assert_wide_copies(driver, word_loads=8)  # the table's entries for a thread's positions


@pytest.mark.parametrize(
    ("width", "launches"), [(32768, 1), pytest.param(131072, 2, marks=pytest.mark.core), (2**20, 3)]
)
def test_topk_slots_takes_no_launch_more_than_topk(width, launches, offline):
    driver, scores = offline(), torch.zeros(1, width)
    sparse_pagetable.topk(scores, 2048)
    assert len(driver.launches) == launches
    sparse_pagetable.topk_slots(scores, 2048, torch.zeros(1, 9, dtype=torch.int32))
    assert len(driver.launches) == 2 * launches
    for kernel in driver.kernels:  # a tile that Triton gave another layout would pass through much shared memory
        assert kernel.metadata.shared <= 256


@pytest.mark.core
def test_topk_of_strided_scores_fits_a_consumer_card(offline):
    driver = offline("sm_86")
    sparse_pagetable.topk(torch.zeros(1, 32768, 2)[..., 0], 2048)
    assert driver.kernels[0].metadata.shared <= 256


def test_the_engines_second_output_compiles_within_the_registers(offline):
    driver, (table, slots, positions) = offline(), torch.zeros(3, 1, 2048, dtype=torch.int32)
    compat.sglang.topk_transform_paged_v2(torch.zeros(1, 8192), table[:, 0], table, slots, 64, None, positions)
    (kernel,) = driver.kernels
    assert kernel.metadata.shared <= 256
    assert not any("STL" in line for line in disassemble(kernel.asm["cubin"]))


@pytest.mark.parametrize("target", ["sm_89", "gfx942"])  # which have the least shared memory
def test_the_largest_k_fits(target, offline):
    driver = offline(target)
    sparse_pagetable.topk(torch.zeros(1, 9000), 8192)
    assert len(driver.launches) == 1
