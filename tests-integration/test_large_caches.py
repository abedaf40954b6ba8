"""The far end of a cache of more than 2^32 elements gives the bits that a small cache gives."""

import math

import pytest
import torch

import conv1d_varlen_states
import kv_copy
import nsa_index_cache
import sparse_pagetable
import triton_attn_unfused
from testkit.buffers import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.large]
ROWS = 64


def random_values(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def plain_rows(cache, rows):
    kv_copy.scatter(cache, rows[:16], random_values(16, 1, 576))
    kv_copy.scatter_mla(cache, rows[16:32], random_values(16, 512), random_values(16, 64))
    kv_copy.move([cache], rows[:32], rows[32:])
    attended = triton_attn_unfused.sparse_attention(random_values(1, 16, 576), cache, cache[..., :512], rows[None])
    return kv_copy.gather(cache, rows), *attended


def fp8_pages(cache, rows):
    options = {"paged": True, "k_scale": 0.1, "v_scale": 0.2, "cache_dtype": torch.float8_e4m3fn}
    kv_copy.scatter_kv(cache[:, 0], cache[:, 1], 16 * rows + 3, *random_values(2, ROWS, 8, 128), **options)
    return [kv_copy.gather(cache[:, 1], 16 * rows + 3, paged=True)]


def fp8_mla_rows(cache, rows):
    kv_copy.scatter_mla_fp8(cache, rows, random_values(ROWS, 512), random_values(ROWS, 64))
    attended = triton_attn_unfused.sparse_attention(random_values(1, 16, 576), cache, cache, rows[None])
    return kv_copy.gather_mla_fp8(cache, rows), *attended


def index_pages(cache, rows):
    nsa_index_cache.quantize_store(cache, 64 * rows, random_values(ROWS, 128))
    nsa_index_cache.store(cache, 64 * rows + 63, *nsa_index_cache.quantize(random_values(ROWS, 128)))
    q, weights = nsa_index_cache.quantize(random_values(1, 64, 128))
    scores = nsa_index_cache.scores(cache, rows[None], q, weights, rows.new_tensor([64 * ROWS]))
    return scores, *nsa_index_cache.gather(cache, rows, 64 * ROWS)


def conv_states(pool, rows):
    batch = random_values(2 * ROWS, 8192), 2 * torch.arange(ROWS + 1, device="cuda")
    conv1d_varlen_states.update_states(pool, rows, *batch, has_initial_state=False)
    return [conv1d_varlen_states.causal_conv1d(pool, rows, *batch, random_values(8192, 4), has_initial_state=True)]


def score_rows(scores, rows):
    scores[rows] = random_values(ROWS, 131072)
    return [sparse_pagetable.topk(scores, 2048)[rows]]


def table_rows(table, rows):
    table[rows] = torch.randint(10**6, (ROWS, 16384), dtype=torch.int32, device="cuda")
    positions = torch.randint(64 * 16384, (ROWS, 2048), device="cuda")
    return [sparse_pagetable.lookup(table, positions, page_size=64, rows=rows)]


@pytest.mark.parametrize(
    ("use", "row_shape", "dtype"),
    [
        (plain_rows, (1, 576), torch.bfloat16),
        (fp8_pages, (2, 16, 8, 128), torch.uint8),
        (fp8_mla_rows, (656,), torch.uint8),
        (index_pages, (8448,), torch.uint8),
        (conv_states, (8192, 3), torch.bfloat16),
        (score_rows, (131072,), torch.bfloat16),
        (table_rows, (16384,), torch.int32),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_rows_past_4_gib(use, row_shape, dtype, device):
    def outcome(first_row):
        torch.manual_seed(0)
        cache = torch.zeros(first_row + ROWS, *row_shape, dtype=dtype, device=device)
        results = use(cache, first_row + torch.randperm(ROWS, dtype=torch.int32, device=device))
        assert cache[first_row:].any()
        assert not any(part.any() for part in cache[:first_row].chunk(64))  # at once, it would take a copy
        return cache[first_row:], *results

    for far, near in zip(outcome(2**32 // math.prod(row_shape) + 1), outcome(0), strict=True):
        assert_same_bits(far, near)
