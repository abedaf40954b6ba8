"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import kv_copy
from kv_copy._check_slots import first_bad_slot_op
from kv_copy._runtime.row_formats import FORMATS
from testkit.buffers import random_bits
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_slots
from testkit.operation_rules import OperationRules
from testkit.package_rules import PackageRules


def scatter(size):
    return {
        "cache": random_bits((size + 9, 3, 48), torch.bfloat16),
        "slots": random_slots(size, size + 9),
        "src": random_bits((size + 2, 3, 48), torch.bfloat16),
        "skip_slot": 0,
    }


def scatter_kv(size):
    pages = size // 4 + 3
    return {
        "k_cache": random_bits((pages, 4, 3, 32), torch.float8_e4m3fn),
        "v_cache": random_bits((pages, 4, 20), torch.float16),
        "slots": random_slots(size, pages * 4),
        "k": random_bits((size, 3, 32), torch.float8_e4m3fn),
        "v": random_bits((size, 20), torch.float16),
        "paged": True,
    }


def gather(size):
    return {
        "cache": random_bits((9, 5, 3, 16), torch.float8_e4m3fn),
        "slots": torch.randint(-2, 47, (3, size), dtype=torch.int32),
        "paged": True,
    }


def scatter_kv_fp8(size):
    return {
        "k_cache": random_bits((size + 9, 3, 32), torch.float8_e4m3fn),
        "v_cache": random_bits((size + 9, 3, 20), torch.float8_e5m2),
        "slots": random_slots(size, size + 9),
        "k": torch.randn(size, 3, 32, dtype=torch.bfloat16),
        "v": torch.randn(size, 3, 20),
        "k_scale": torch.rand(3) / 100,
        "v_scale": 0.3,
    }


def scatter_mla(size):
    return {
        "cache": random_bits((size + 9, 80), torch.float16),
        "slots": random_slots(size, size + 9),
        "latent": random_bits((size, 64), torch.float16),
        "rope": random_bits((size, 1, 16), torch.float16),
    }


def gather_fp8(size):
    return {
        "cache": torch.randn(45, 3, 16).to(torch.float8_e4m3fn).view(torch.uint8),
        "slots": torch.randint(-2, 47, (size,), dtype=torch.int32),
        "scale": torch.rand(3),
        "dtype": torch.bfloat16,
        "cache_dtype": torch.float8_e4m3fn,
    }


def mla_parts(size):
    return {"latent": torch.randn(size, 512, dtype=torch.bfloat16), "rope": torch.randn(size, 64, dtype=torch.bfloat16)}


def scatter_mla_fp8(size):
    cache = random_bits((size + 9, 656), torch.uint8)
    return {"cache": cache, "slots": random_slots(size, size + 9), **mla_parts(size), "ue8m0": False, "skip_slot": 0}


def gather_mla_fp8(size):
    cache = torch.zeros(12, 656, dtype=torch.uint8)
    kv_copy.reference.scatter_mla_fp8(cache, torch.arange(12), **mla_parts(12))
    return {"cache": cache.view(4, 3, 656), "slots": torch.randint(-2, 14, (size,), dtype=torch.int32), "paged": True}


def split_cache(format, pages):
    cache = torch.zeros(pages, 3, FORMATS[format].row_bytes, dtype=torch.uint8)
    rows = torch.randn(3 * pages, 512)
    kv_copy.reference.scatter_mla_fp8(cache, torch.arange(3 * pages), rows, None, paged=True, format=format)
    return {"cache": cache, "paged": True, "format": format}


def scatter_mla_fp4(size):
    parts = {"latent": torch.randn(size, 448, dtype=torch.float16), "rope": torch.randn(size, 64)}
    slots = random_slots(size, size // 3 * 3 + 9)
    return {**split_cache("v41_fp4_split", size // 3 + 3), "slots": slots, **parts, "min_scale": 0.25}


def gather_mla_v4(size):
    return {**split_cache("v4", 4), "slots": torch.randint(-2, 14, (size,), dtype=torch.int32)}


def move(size):
    rows = [((3, 16), torch.bfloat16), ((20,), torch.float8_e4m3fn), ((3, 16), torch.bfloat16)]
    return {
        "caches": [random_bits((max(size, 130) + 9, *row), dtype) for row, dtype in rows],
        "src_slots": torch.randint(-1, max(size, 130) + 10, (size,), dtype=torch.int32),
        "dst_slots": random_slots(size, max(size, 130) + 9),
    }


def move_disjoint(size):
    pages = max(size, 130) + 3
    slots = random_slots(2 * size, 2 * pages)
    caches = [random_bits((pages, 2, 48), torch.float16) for _ in range(2)]
    pairs = {"src_slots": slots[:size].clone(), "dst_slots": slots[size:].clone()}
    return {"caches": caches, **pairs, "paged": True, "disjoint": True}


def first_bad_slot(slots, num_slots, backend="auto"):
    """The device's part of `check_slots`."""
    return first_bad_slot_op(slots, num_slots, None, backend)


def slots_to_check(size):
    return {"slots": torch.randint(-3, 3 * size + 1, (size,), dtype=torch.int32), "num_slots": 3 * size}


def writes(name, function, make, *caches, **options):
    return Example(name, function, make, writes=caches, any_dtype=caches, **options)


def reads(name, function, make, **options):
    return Example(name, function, make, takes_out=True, any_shape=("slots",), **options)


EXAMPLES = [
    writes("scatter", kv_copy.scatter, scatter, "cache"),
    writes("scatter_kv", kv_copy.scatter_kv, scatter_kv, "k_cache", "v_cache"),
    writes("scatter_kv_fp8", kv_copy.scatter_kv, scatter_kv_fp8, "k_cache", "v_cache"),
    writes("scatter_mla", kv_copy.scatter_mla, scatter_mla, "cache"),
    Example("scatter_mla_fp8", kv_copy.scatter_mla_fp8, scatter_mla_fp8, writes=("cache",), contiguous_rows=("cache",)),
    Example("scatter_mla_fp4", kv_copy.scatter_mla_fp8, scatter_mla_fp4, writes=("cache",), contiguous_rows=("cache",)),
    reads("gather", kv_copy.gather, gather, any_dtype=("cache",)),
    reads("gather_fp8", kv_copy.gather, gather_fp8),
    reads("gather_mla_fp8", kv_copy.gather_mla_fp8, gather_mla_fp8, contiguous_rows=("cache",)),
    reads("gather_mla_v4", kv_copy.gather_mla_fp8, gather_mla_v4, contiguous_rows=("cache",)),
    writes("move", kv_copy.move, move, "caches[0]", "caches[1]", "caches[2]", launches=2, scratch=1, largest=130),
    writes("move_disjoint", kv_copy.move, move_disjoint, "caches[0]", "caches[1]", largest=130),
    Example("check_slots", first_bad_slot, slots_to_check, scratch=1),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(OperationRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = kv_copy
    call = "package.gather(torch.ones(4, 2), torch.tensor([1]), backend=backend)"
