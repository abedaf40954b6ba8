"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import nsa_index_cache
from testkit.buffers import random_bits
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_cu_seqlens, random_slots
from testkit.operation_rules import OperationRules
from testkit.package_rules import PackageRules


def store(size):
    pages = size // 4 + 3
    return {
        "cache": random_bits((pages, 4 * 132), torch.uint8),
        "slots": random_slots(size, pages * 4),
        "keys": random_bits((size, 128), torch.float8_e4m3fn),
        "scales": random_bits((size,), torch.float32),
        "skip_slot": 0,
    }


def gather_sequence(size):
    return {
        "cache": random_bits((9, 4 * 132), torch.uint8),
        "page_table": torch.randint(-1, 10, (size // 4 + 1,), dtype=torch.int32),
        "num_tokens": size,
    }


def gather_batch(size):
    requests = size // 7 + 2
    return {
        "cache": random_bits((9, 2, 52), torch.uint8),
        "page_table": torch.randint(-1, 10, (requests, size // 8 + 1), dtype=torch.int32),
        "num_tokens": size + 2 * bool(size),
        "cu_seqlens": random_cu_seqlens(requests, size),
        "head_dim": 48,
        "fill": True,
        "dtype": torch.float8_e4m3fnuz,
    }


def quantize(size):
    return {"x": torch.randn(size, 3, 48, dtype=torch.float16), "ue8m0": True, "dtype": torch.float8_e4m3fnuz}


def quantize_store(size):
    arguments = {name: value for name, value in store(size).items() if name != "scales"}
    return arguments | {"keys": torch.randn(size, 128, dtype=torch.bfloat16)}


def scoring(queries, requests, width, page_size, head_dim, dtype):
    """Small integers, whose products every GPU sums exactly."""
    cache, slots = nsa_index_cache.allocate(5, page_size=page_size, head_dim=head_dim), torch.arange(5 * page_size)
    keys, scales = torch.randint(-3, 4, (len(slots), head_dim)).to(dtype), torch.rand(len(slots))
    nsa_index_cache.store(cache, slots, keys, scales, head_dim=head_dim, backend="torch")
    return {
        "cache": cache,
        "page_table": torch.randint(-1, 6, (requests, width), dtype=torch.int32),
        "q": torch.randint(-3, 4, (queries, 3, head_dim)).to(dtype),
        "weights": torch.randn(queries, 3),
        "lengths": torch.randint(width * page_size + 9, (queries,), dtype=torch.int32),
    }


def scores_decode(size):
    """On Hopper, the Gluon kernel. It scores up to the table's last column."""
    options = {"rows": torch.randint(-1, 4, (3,), dtype=torch.int32), "max_len": size + 128 * bool(size), "fill": True}
    return scoring(3, 4, size // 64 + 3, 64, 128, torch.float8_e4m3fn) | options


def scores_prefill(size):
    queries = size // 4 + 6 * bool(size)
    arguments = scoring(queries, 3, size // 16 + 3, 4, 48, torch.float8_e4m3fnuz)
    return arguments | {"q_scales": torch.rand(queries, 3), "cu_seqlens": random_cu_seqlens(3, queries)}


def scores_unquantized(size):
    """Three draft tokens for each request."""
    arguments = scoring(5, 2, size // 16 + 3, 12, 24, torch.float8_e4m3fn)
    cache = torch.randint(-3, 4, (5, 12, 24)).bfloat16()
    return arguments | {"cache": cache, "q": arguments["q"].bfloat16(), "queries_per_row": 3}


def packed_scores(size):
    queries = size // 8 + 3 * bool(size)
    starts = torch.randint(-1, size + 1, (queries,), dtype=torch.int32)[torch.arange(queries) // 3]
    return {
        "keys": torch.randint(-3, 4, (size, 128)).to(torch.float8_e4m3fn),
        "scales": torch.rand(size),
        "q": torch.randint(-3, 4, (queries, 3, 128)).to(torch.float8_e4m3fn),
        "weights": torch.randn(queries, 3),
        "starts": starts,
        "ends": starts + torch.randint(size + 2, (queries,), dtype=torch.int32),
        "relative": False,
    }


def move(size):
    pages = max(size, 130) // 4 + 3
    caches = [random_bits((pages, 4 * 36), torch.uint8) for _ in range(2)]
    src_slots = torch.randint(-1, 4 * pages + 1, (size,), dtype=torch.int32)
    return {"caches": caches, "src_slots": src_slots, "dst_slots": random_slots(size, 4 * pages), "head_dim": 32}


MOVED = {"writes": ("caches[0]", "caches[1]"), "contiguous_rows": ("caches[0]", "caches[1]")}
SCORES = {"takes_out": True, "contiguous_rows": ("cache",), "tolerance": 1e-4}
EXAMPLES = [
    Example("scores_decode", nsa_index_cache.scores, scores_decode, **SCORES),
    Example("scores_prefill", nsa_index_cache.scores, scores_prefill, **SCORES),
    Example("scores_unquantized", nsa_index_cache.scores, scores_unquantized, takes_out=True, tolerance=1e-4),
    Example("packed_scores", nsa_index_cache.packed_scores, packed_scores, takes_out=True, tolerance=1e-4),
    Example("quantize", nsa_index_cache.quantize, quantize, takes_out=True, any_shape=("x",)),
    Example(
        "quantize_store", nsa_index_cache.quantize_store, quantize_store, writes=("cache",), contiguous_rows=("cache",)
    ),
    Example("store", nsa_index_cache.store, store, writes=("cache",), contiguous_rows=("cache",)),
    Example("move", nsa_index_cache.move, move, **MOVED, launches=2, scratch=1, largest=130),
    Example("gather_sequence", nsa_index_cache.gather, gather_sequence, takes_out=True, contiguous_rows=("cache",)),
    Example("gather_batch", nsa_index_cache.gather, gather_batch, takes_out=True, contiguous_rows=("cache",)),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(OperationRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = nsa_index_cache
    call = "package.gather(package.allocate(2), torch.tensor([1]), 5, backend=backend)"
