"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import kv_copy
from testkit.buffers import random_bits
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_slots
from testkit.package_rules import PackageRules
from testkit.rules import ArgumentRules, IndexRules, InferenceRules, ResultRules, ServingRules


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


EXAMPLES = [
    Example("scatter", kv_copy.scatter, scatter, writes=("cache",), any_dtype=("cache",)),
    Example(
        "scatter_kv", kv_copy.scatter_kv, scatter_kv, writes=("k_cache", "v_cache"), any_dtype=("k_cache", "v_cache")
    ),
    Example("gather", kv_copy.gather, gather, takes_out=True, any_dtype=("cache",), any_shape=("slots",)),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(ResultRules, IndexRules, InferenceRules, ArgumentRules, ServingRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = kv_copy
    call = "package.gather(torch.ones(4, 2), torch.tensor([1]), backend=backend)"
