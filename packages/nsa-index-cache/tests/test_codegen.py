import pytest
import torch

import nsa_index_cache
from testkit.compiler_rules import assert_wide_copies

pytestmark = pytest.mark.compiler


def test_keys_move_16_bytes_at_a_time(offline):
    driver, cache = offline(), nsa_index_cache.allocate(4)
    keys, scales = nsa_index_cache.gather(cache, torch.arange(2)[None], 70, cu_seqlens=torch.tensor([0, 70]))
    assert_wide_copies(driver)
    nsa_index_cache.store(cache, torch.arange(70), keys, scales)
    assert_wide_copies(driver)


def test_20_million_tokens_fit_the_grid(offline):
    driver, table = offline(), torch.zeros(312500, dtype=torch.int32)
    out = None, torch.zeros(20_000_000)
    nsa_index_cache.gather(nsa_index_cache.allocate(1), table, 20_000_000, out=out)
    ((x, y, z),) = [launch.grid for launch in driver.launches]
    assert (x < 2**31, y, z) == (True, 1, 1)


@pytest.mark.parametrize(("target", "in_hardware"), [("sm_80", False), ("sm_90", True)])
def test_quantising_uses_fp8_units_only_where_there_are_some(target, in_hardware, offline):
    driver, keys = offline(target), torch.zeros(70, 128, dtype=torch.bfloat16)
    nsa_index_cache.quantize_store(nsa_index_cache.allocate(4), torch.arange(70), keys)
    assert_wide_copies(driver)
    assert ("e4m3x2" in driver.bound[-1].asm["ptx"]) == in_hardware
    assert "e4m3x2.f16" not in driver.bound[-1].asm["ptx"]  # which would round twice
