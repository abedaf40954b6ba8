"""The rules that all packages share, applied to each operation here."""

import pytest
import torch

import conv1d_varlen_states
from conv1d_varlen_states._varlen_conv1d import conv1d_gradient_op
from testkit.buffers import random_bits
from testkit.compiler_rules import CompilerRules
from testkit.examples import Example, random_cu_seqlens, random_slots
from testkit.mode_rules import GlobalStateRules, NoGradientRules, TransformRules
from testkit.package_rules import PackageRules
from testkit.rules import ArgumentRules, IndexRules, ResultRules
from testkit.serving_rules import ServingRules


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


def pooled(size, dim, state_len, dtype, make):
    sequences = size // 5 + 3
    return {
        "pool": make((sequences + 2, dim, state_len), dtype=dtype),
        "slots": random_slots(sequences, sequences + 2),
        "x": make((size, dim), dtype=dtype),
        "cu_seqlens": random_cu_seqlens(sequences, max(size - 1, 0)),
        "has_initial_state": torch.rand(sequences) < 0.7,
        "skip_slot": 0,
    }


def update_states(size):
    return pooled(size, 80, 5, torch.bfloat16, random_bits) | {"has_initial_state": True}


def causal_conv1d(size):
    filter_ = {"weight": torch.randn(48, 3) / 2, "bias": torch.randn(48), "activation": "silu"}
    return pooled(size, 48, 3, torch.float16, torch.randn) | filter_


def drafts(size):
    arguments = pooled(size, 24, 11, torch.float16, torch.randn)
    slots = arguments["slots"]
    return arguments | {
        "pool": arguments["pool"].float(),
        "weight": torch.randn(24, 3) / 2,
        "source_slots": slots.clone(),
        "accepted": torch.randint(1, 8, slots.shape, dtype=torch.int32),
        "dilation": 2,
    }


def varlen_conv1d(size):
    sequences = size // 9 + 3
    return {
        "x": torch.randn(size, 20),
        "cu_seqlens": random_cu_seqlens(sequences, max(size - 1, 0)),
        "weight": torch.randn(20, 4) / 2,
        "bias": torch.randn(20),
        "initial_states": torch.randn(sequences, 20, 3),
        "activation": "silu",
    }


def backward(size):
    return varlen_conv1d(size) | {"grad": torch.randn(size, 20)}


def conv1d_gradient(grad, x, cu_seqlens, weight, bias, initial_states, activation, backend="auto"):
    return conv1d_gradient_op(grad, x, cu_seqlens, weight, bias, initial_states, activation, 1, backend)


POOL_EXAMPLES = [
    Example("update_states", conv1d_varlen_states.update_states, update_states, writes=("pool",), any_dtype=("x",)),
    Example(
        "causal_conv1d",
        conv1d_varlen_states.causal_conv1d,
        causal_conv1d,
        writes=("pool",),
        takes_out=True,
        tolerance=2e-3,
    ),
    Example("drafts", conv1d_varlen_states.causal_conv1d, drafts, writes=("pool",), takes_out=True, tolerance=2e-3),
]
EXAMPLES = [
    *POOL_EXAMPLES,
    Example("varlen_conv1d", conv1d_varlen_states.varlen_conv1d, varlen_conv1d, tolerance=1e-5),
    Example("fresh", conv1d_varlen_states.last_states, fresh, takes_out=True, any_dtype=("x",)),
    Example("continued", conv1d_varlen_states.last_states, continued, takes_out=True, any_dtype=("x",)),
]
BACKWARD = Example("backward", conv1d_gradient, backward, tolerance=1e-4, launches=2)


@pytest.fixture(params=EXAMPLES, ids=str)
def example(request):
    return request.param


class TestOperations(ResultRules, IndexRules, ArgumentRules, ServingRules, GlobalStateRules, TransformRules):
    pass


@pytest.mark.parametrize("example", POOL_EXAMPLES, ids=str)
class TestOperationsWithoutGradients(NoGradientRules):
    pass


@pytest.mark.parametrize("example", [BACKWARD], ids=str)
class TestBackward(ResultRules, IndexRules):
    pass


@pytest.mark.parametrize("example", [*EXAMPLES, BACKWARD], ids=str)
class TestCompiled(CompilerRules):
    pass


class TestPackage(PackageRules):
    package = conv1d_varlen_states
    call = "package.last_states(torch.ones(4, 2), torch.tensor([0, 4]), 3, backend=backend)"
