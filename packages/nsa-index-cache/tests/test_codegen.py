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
