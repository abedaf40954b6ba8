import pytest
import torch

import nsa_index_cache
from testkit.compiler_rules import assert_hoppers_own, assert_safe_products, assert_wide_copies

pytestmark = pytest.mark.compiler


def test_keys_move_16_bytes_at_a_time(offline):
    driver, cache = offline(), nsa_index_cache.allocate(4)
    keys, scales = nsa_index_cache.gather(cache, torch.arange(2)[None], 70, cu_seqlens=torch.tensor([0, 70]))
    assert_wide_copies(driver, word_loads=1, word_stores=1)
    nsa_index_cache.store(cache, torch.arange(70), keys, scales)
    assert_wide_copies(driver, word_loads=1, word_stores=1)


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
    assert_wide_copies(driver, word_stores=1)
    assert ("e4m3x2" in driver.kernels[-1].asm["ptx"]) == in_hardware
    assert "e4m3x2.f16" not in driver.kernels[-1].asm["ptx"]  # which would round twice


def score(queries, heads, head_dim, table_width=8, page_size=64):
    q = torch.zeros(queries, heads, head_dim, dtype=torch.float8_e4m3fn)
    cache = nsa_index_cache.allocate(2, page_size=page_size, head_dim=head_dim)
    table = torch.zeros(1, table_width, dtype=torch.int64)
    rows = torch.zeros(queries, dtype=torch.int32)
    nsa_index_cache.scores(cache, table, q, torch.zeros(queries, heads), rows, rows=rows, fill=False)


def score_packed(queries, heads, head_dim, dtype=torch.float8_e4m3fn):
    keys, q = torch.zeros(99, head_dim, dtype=dtype), torch.zeros(queries, heads, head_dim, dtype=dtype)
    scales, starts = torch.zeros(99) if dtype.itemsize == 1 else None, torch.zeros(queries, dtype=torch.int32)
    nsa_index_cache.packed_scores(keys, scales, q, torch.zeros(queries, heads), starts, starts, fill=False)


@pytest.mark.parametrize("target", ["sm_89", "sm_100", "gfx942"])  # the least shared memory, and tensor memory
@pytest.mark.parametrize(("heads", "head_dim"), [(64, 128), (128, 256)])
def test_the_hungriest_windows_fit(heads, head_dim, target, offline):
    driver = offline(target)
    score(8, heads, head_dim, page_size=16)
    assert len(driver.launches) == 1


@pytest.mark.parametrize("target", ["sm_89", "gfx942"])
@pytest.mark.parametrize(("heads", "head_dim"), [(64, 128), (128, 256)])
def test_unquantized_keys_fit(heads, head_dim, target, offline):
    driver, cache = offline(target), torch.zeros(2, 16, head_dim, dtype=torch.bfloat16)
    q, table = cache.new_zeros(4, heads, head_dim), torch.zeros(1, 4, dtype=torch.int64)
    nsa_index_cache.scores(cache, table, q, torch.zeros(4, heads), table[0], queries_per_row=4, fill=False)
    score_packed(4, heads, head_dim, cache.dtype)
    assert len(driver.launches) == 2


def test_scoring_uses_fp8_units_and_a_grid_that_ignores_the_tables_width(offline):
    driver = offline()
    for table_width in (2**14, 2**17):
        score(1, 64, 128, table_width)
    assert driver.launches[0].grid == driver.launches[1].grid
    assert ".f32.e4m3.e4m3" in driver.kernels[-1].asm["ptx"]


@pytest.mark.core
@pytest.mark.parametrize(
    ("call", "queries", "heads"), [(score, 1, 64), (score, 2, 64), (score, 4, 64), (score, 4, 5), (score_packed, 4, 64)]
)
def test_hopper_has_its_own_kernel(call, queries, heads, offline):
    driver = offline()
    call(queries, heads, 128)
    assert_hoppers_own(driver.kernels[0])
    assert_safe_products(driver)
