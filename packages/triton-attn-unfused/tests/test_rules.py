"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import triton_attn_unfused
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example
from testkit.package_rules import PackageRules
from testkit.rules import ArgumentRules, ResultRules
from testkit.serving_rules import ServingRules


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


def scores(size):
    return {"q": half(3, 5, 6, 32), "k": half(3, size, 3, 32), "scale": 0.2}


def softmax(size):
    return {"scores": half(3, 3, 4, size), "mask": torch.rand(3, 3, 4, size) < 0.8, "causal": True}


def weighted_sum(size):
    return {"probs": half(3, 6, 5, size), "v": half(3, size, 3, 32)}


def attention(size):
    return {
        "q": half(3, 5, 6, 32),
        "k": half(3, size, 3, 32),
        "v": half(3, size, 3, 16),
        "mask": half(3, 6, 5, size),
        "alibi": torch.rand(6) / 8,
        "causal": True,
    }


def self_attention(size):
    return {"q": half(1, size, 1, 16), "k": half(1, size, 1, 16), "v": half(1, size, 1, 16)}


EXAMPLES = [
    Example("scores", triton_attn_unfused.scores, scores, tolerance=1e-4),
    Example("softmax", triton_attn_unfused.softmax, softmax, tolerance=1e-3, max_kernels=6),
    Example("weighted_sum", triton_attn_unfused.weighted_sum, weighted_sum, tolerance=2e-3),
    Example("attention", triton_attn_unfused.attention, attention, takes_out=True, tolerance=2e-3),
    Example(
        "self_attention", triton_attn_unfused.attention, self_attention, takes_out=True, tolerance=2e-3, max_kernels=4
    ),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(ResultRules, ArgumentRules, ServingRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = triton_attn_unfused
    call = "package.softmax(torch.ones(1, 1, 2, 2), backend=backend)"
