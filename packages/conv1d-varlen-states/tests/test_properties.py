"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import conv1d_varlen_states
from testkit.buffers import random_bits
from testkit.examples import Example, random_cu_seqlens, random_slots
from testkit.properties import FLOATS, SKIP_SLOTS, PropertyRules, optional, widths

ANY_DTYPE = FLOATS | st.sampled_from([torch.int8, torch.bool, torch.float8_e4m3fn, torch.float64])
DIMS = widths(64, 520, 1536, most=150)


@st.composite
def last_states(draw):
    sequences, dim, state_len = draw(st.integers(1, 20)), draw(DIMS), draw(st.integers(0, 12))
    dtype, continued = draw(ANY_DTYPE), draw(st.booleans())

    def make(size):
        return {
            "x": random_bits((size, dim), dtype),
            "cu_seqlens": random_cu_seqlens(sequences, size),
            "state_len": state_len,
            "initial_states": random_bits((sequences, dim, state_len), dtype) if continued else None,
        }

    return Example("last_states", conv1d_varlen_states.last_states, make, takes_out=True)


@st.composite
def batches(draw, dim, state_len, dtype, make_values):
    """A function that makes the arguments of `update_states`."""
    sequences, unowned, skip_slot = draw(st.integers(1, 12)), draw(st.integers(0, 3)), draw(SKIP_SLOTS)
    continued, tokens_per_size = draw(optional(st.booleans())), draw(st.sampled_from([0.4, 0.1]))

    def make(size):
        tokens = int(size * tokens_per_size)
        return {
            "pool": make_values((sequences + 2, dim, state_len), dtype=dtype),
            "slots": random_slots(sequences, sequences + 2),
            "x": make_values((tokens + unowned, dim), dtype=dtype),
            "cu_seqlens": random_cu_seqlens(sequences, tokens),
            "has_initial_state": torch.rand(sequences) < 0.7 if continued is None else continued,
            "skip_slot": skip_slot,
        }

    return make


@st.composite
def update_states(draw):
    make = draw(batches(draw(DIMS), draw(widths(3, 4, most=20)), draw(ANY_DTYPE), random_bits))
    return Example("update_states", conv1d_varlen_states.update_states, make, writes=("pool",))


@st.composite
def causal_conv1d(draw):
    dim, width, dtype = draw(DIMS), draw(st.just(4) | st.integers(1, 9)), draw(FLOATS)
    batch = draw(batches(dim, width - 1 + draw(st.sampled_from([0, 1, 7])), dtype, torch.randn))
    weight_dtype, bias_dtype, activation = draw(FLOATS), draw(optional(FLOATS)), draw(optional(st.just("silu")))

    def make(size):
        weight, bias = torch.randn(dim, width, dtype=weight_dtype), bias_dtype and torch.randn(dim, dtype=bias_dtype)
        return batch(size) | {"weight": weight, "bias": bias, "activation": activation}

    settings = {"writes": ("pool",), "takes_out": True, "tolerance": max(torch.finfo(dtype).eps, 1e-5)}
    return Example("causal_conv1d", conv1d_varlen_states.causal_conv1d, make, **settings)


@pytest.mark.parametrize("strategy", [last_states, update_states, causal_conv1d])
class TestProperties(PropertyRules):
    pass
