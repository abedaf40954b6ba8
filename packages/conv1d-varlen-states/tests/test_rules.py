"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import conv1d_varlen_states
from testkit.buffers import random_bits
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_cu_seqlens
from testkit.package_rules import PackageRules
from testkit.rules import ArgumentRules, IndexRules, InferenceRules, ResultRules, ServingRules


def fresh(size):
    cu_seqlens = random_cu_seqlens(size // 4 + 1, size)
    return {"x": random_bits((size, 80), torch.bfloat16), "cu_seqlens": cu_seqlens, "state_len": 3}


def continued(size):
    sequences = size // 2 + 1
    return {
        "x": random_bits((size, 37), torch.float32),
        "cu_seqlens": random_cu_seqlens(sequences, size),
        "state_len": 5,
        "initial_states": random_bits((sequences, 37, 5), torch.float32),
    }


EXAMPLES = [
    Example("fresh", conv1d_varlen_states.last_states, fresh, takes_out=True, any_dtype=("x",)),
    Example("continued", conv1d_varlen_states.last_states, continued, takes_out=True, any_dtype=("x",)),
]


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(ResultRules, IndexRules, InferenceRules, ArgumentRules, ServingRules):
    pass


class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = conv1d_varlen_states
    call = "package.last_states(torch.ones(4, 2), torch.tensor([0, 4]), 3, backend=backend)"
