"""Each operation over generated shapes, dtypes and options."""

import pytest
import torch
from hypothesis import strategies as st

import conv1d_varlen_states
from conv1d_varlen_states._engines import decode_op, prefill_op
from conv1d_varlen_states._last_states import last_states_gradient_op
from conv1d_varlen_states._varlen_conv1d import batched_conv1d_op, conv1d_gradient_op
from testkit.buffers import random_bits
from testkit.examples import Example, random_cu_seqlens, random_slots
from testkit.properties import FLOATS, SKIP_SLOTS, PropertyRules, optional, widths

ANY_DTYPE = FLOATS | st.sampled_from([torch.int8, torch.bool, torch.float8_e4m3fn, torch.float64])
DIMS = widths(64, 520, 1536, most=150)
SMALL_DIMS = widths(16, 64, most=40)  # where tokens may be contiguous, a program takes few channels


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def tolerance_of(*dtypes):
    return max(1e-5, *(torch.finfo(dtype).eps for dtype in dtypes if dtype))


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
def last_states_gradient(draw):
    shape = draw(st.integers(1, 20)), draw(DIMS), draw(st.integers(0, 12))
    dtype, continued = draw(FLOATS), draw(st.booleans())

    def gradient(grad, cu_seqlens, tokens, backend):
        return last_states_gradient_op(grad, cu_seqlens, tokens, continued, backend)

    def make(size):
        return {"grad": random_bits(shape, dtype), "cu_seqlens": random_cu_seqlens(shape[0], size), "tokens": size}

    return Example("last_states_gradient", gradient, make)


@st.composite
def batches(draw, dim, state_len, dtype, pool_dtype, make_values, longest=None):
    """A function that makes the arguments of `update_states`."""
    sequences, unowned, skip_slot = draw(st.integers(1, 12)), draw(st.integers(0, 3)), draw(SKIP_SLOTS)
    continued, tokens_per_size = draw(optional(st.booleans())), draw(st.sampled_from([0.4, 0.1]))
    shared = 2 * draw(st.booleans())  # slots that are only read

    def make(size):
        rows = int(size * tokens_per_size) + unowned
        rows = min(rows, longest * sequences) if longest else rows
        slots = random_slots(sequences + 1, sequences + 2)
        slots[slots == sequences + 2] += shared
        sources = torch.where(torch.rand(slots.shape) < 0.3, slots, sequences + 2 + integers(0, 2, len(slots)))
        return {
            "pool": make_values((sequences + 2 + shared, dim, state_len), dtype=pool_dtype),
            "slots": slots,
            "x": make_values((rows, dim), dtype=dtype),
            "cu_seqlens": random_cu_seqlens(sequences, max(rows - unowned, 0)),
            "has_initial_state": torch.rand(sequences) < 0.7 if continued is None else continued,
            "source_slots": sources if shared else None,
            "skip_slot": skip_slot,
        }

    return make


@st.composite
def update_states(draw):
    dtype, converted = draw(ANY_DTYPE), draw(st.integers(0, 3)) == 3
    dtypes = (draw(FLOATS), draw(FLOATS), torch.randn) if converted else (dtype, dtype, random_bits)
    make = draw(batches(draw(DIMS), draw(widths(3, 4, most=20)), *dtypes))
    return Example("update_states", conv1d_varlen_states.update_states, make, writes=("pool",))


@st.composite
def filters(draw, dim):
    """The width, and a function that makes the arguments."""
    width, weight_dtype, bias_dtype = draw(st.just(4) | st.integers(1, 9)), draw(FLOATS), draw(optional(FLOATS))
    activation = draw(optional(st.just("silu")))

    def make():
        weight, bias = torch.randn(dim, width, dtype=weight_dtype), bias_dtype and torch.randn(dim, dtype=bias_dtype)
        return {"weight": weight, "bias": bias, "activation": activation}

    return width, make


@st.composite
def causal_conv1d(draw):
    dim, dtype, dilation = draw(DIMS), draw(FLOATS), draw(st.sampled_from([1, 1, 2, 5]))
    (width, filter_), spare, drafts = draw(filters(dim)), draw(st.sampled_from([0, 1, 3, 7])), draw(st.booleans())
    state_len, pool_dtype = (width - 1) * dilation + spare, draw(st.just(dtype) | FLOATS)
    batch = draw(batches(dim, state_len, dtype, pool_dtype, torch.randn, longest=drafts and spare + 1))

    def make(size):
        arguments = batch(size) | filter_() | {"dilation": dilation}
        return arguments | {"accepted": integers(1, spare + 2, len(arguments["slots"])) if drafts else None}

    settings = {"writes": ("pool",), "takes_out": True, "tolerance": tolerance_of(dtype)}
    return Example("causal_conv1d", conv1d_varlen_states.causal_conv1d, make, **settings)


@st.composite
def training_calls(draw, batched):
    """The tolerance, and a function that makes the arguments of `varlen_conv1d` or of its batched form."""
    dim, dtype, dilation = draw(SMALL_DIMS), draw(FLOATS), 1 if batched else draw(st.sampled_from([1, 1, 2, 5]))
    (width, filter_), continued, has_ids = draw(filters(dim)), draw(st.booleans()), draw(st.booleans())
    sequences, tokens_per_size = draw(st.integers(1, 2 if batched else 6)), draw(st.sampled_from([0.1, 0.3]))

    def make(size):
        tokens, initial = int(size * tokens_per_size), torch.randn(sequences, dim, (width - 1) * dilation, dtype=dtype)
        if batched:
            x = torch.randn(sequences, dim, tokens, dtype=dtype)
            rows = {"x": x, "seq_idx": integers(-1, 3, sequences, tokens) if has_ids else None}
        else:
            rows = {"x": torch.randn(tokens + 2, dim, dtype=dtype), "cu_seqlens": random_cu_seqlens(sequences, tokens)}
        return rows | filter_() | {"initial_states": initial if continued else None, "dilation": dilation}

    return dtype, make


@st.composite
def varlen_conv1d(draw):
    dtype, make = draw(training_calls(batched=False))
    return Example("varlen_conv1d", conv1d_varlen_states.varlen_conv1d, make, tolerance=tolerance_of(dtype))


@st.composite
def batched_conv1d(draw):
    def convolve(x, seq_idx, weight, bias, initial_states, activation, dilation, backend):
        return batched_conv1d_op(x, seq_idx, weight, bias, initial_states, activation, dilation, backend)

    dtype, make = draw(training_calls(batched=True))
    return Example("batched_conv1d", convolve, make, tolerance=tolerance_of(dtype))


@st.composite
def conv1d_gradient(draw):
    def gradient(grad, x, weight, bias, initial_states, activation, dilation, backend, cu_seqlens=None, seq_idx=None):
        boundaries = seq_idx if cu_seqlens is None else cu_seqlens
        return conv1d_gradient_op(grad, x, boundaries, weight, bias, initial_states, activation, dilation, backend)

    def make(size):
        arguments = forward(size)
        return arguments | {"grad": torch.randn_like(arguments["x"])}

    dtype, forward = draw(training_calls(batched=draw(st.booleans())))
    filter_dtypes = [getattr(forward(0)[name], "dtype", None) for name in ("weight", "bias")]
    return Example("conv1d_gradient", gradient, make, tolerance=max(tolerance_of(dtype, *filter_dtypes), 1e-4))


@st.composite
def prefill(draw):
    dim, dtype, sequences = 4 * draw(st.integers(0, 10)), draw(FLOATS), draw(st.integers(1, 4))
    (width, filter_), pool_dtype, spare = draw(filters(dim)), draw(st.just(dtype) | FLOATS), draw(st.integers(0, 3))
    packed, has_slots, split = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([0, 0, 4]))

    def convolve(x, weight, bias, pool, cu_seqlens, slots, continued, activation, backend):
        return prefill_op(
            x, weight, bias, pool, cu_seqlens, slots, continued, activation, None, split * packed, backend
        )

    def make(size):
        return filter_() | {
            "x": torch.randn((size // 3, dim) if packed else (sequences, dim, size // 8), dtype=dtype),
            "pool": torch.randn(sequences + 2, dim, width - 1 + spare, dtype=pool_dtype),
            "cu_seqlens": random_cu_seqlens(sequences, size // 3) if packed else None,
            "slots": random_slots(sequences, sequences + 2) if has_slots else None,
            "continued": torch.rand(sequences) < 0.7,
        }

    return Example("prefill", convolve, make, writes=("pool",), tolerance=tolerance_of(dtype))


class DecodeExample(Example):
    def may_repeat(self, name):
        return super().may_repeat(name) and name != "window_rows"


@st.composite
def decode(draw):
    dim, dtype, seqlen, batch = draw(DIMS), draw(FLOATS), draw(st.integers(1, 6)), draw(st.integers(1, 5))
    (width, filter_), pool_dtype = draw(filters(dim)), draw(st.just(dtype) | FLOATS)
    project, rolls = draw(st.sampled_from(["causal_conv1d", "vllm", "sglang", "sglang"])), draw(st.booleans())
    has_slots, second, third = draw(st.booleans()), draw(st.booleans()), draw(st.booleans())
    drafts, ring = rolls and project != "causal_conv1d", rolls and project == "causal_conv1d"
    packed, has_windows, is_tree = (
        second and project == "vllm",
        *(each and project == "sglang" for each in (second, third)),
    )
    state_len = width - 1 + (seqlen - 1 if drafts else 0) + draw(st.integers(0, 2))

    def convolve(x, pool, weight, bias, activation, slots, cache_seqlens, accepted, cu_seqlens, windows, window_rows,
                 next_token, next_sibling, parents, backend):  # fmt: skip
        out = x if project == "vllm" else None
        return decode_op(x, pool, weight, bias, activation, slots, 0 if has_slots else None, cache_seqlens, accepted,
                         cu_seqlens, seqlen, windows, window_rows, next_token, next_sibling, parents, project, out,
                         backend)  # fmt: skip

    def make(size):
        dense = (batch, dim) if seqlen == 1 and third else (batch, dim, seqlen)
        tree = {name: integers(-1, seqlen, batch, seqlen) for name in ("next_token", "next_sibling", "parents")}
        return filter_() | {name: table if is_tree else None for name, table in tree.items()} | {
            "x": torch.randn((size // 10, dim) if packed else dense, dtype=dtype),
            "pool": torch.randn(batch + 2, dim, state_len, dtype=pool_dtype),
            "slots": random_slots(batch, batch + 2) if has_slots else None,
            "cache_seqlens": integers(0, 50, batch) if ring else None,
            "accepted": integers(1, seqlen + 1, batch) if drafts else None,
            "cu_seqlens": random_cu_seqlens(batch, size // 10) if packed else None,
            "windows": torch.randn(batch + 1, seqlen, dim, width - 1, dtype=pool_dtype) if has_windows else None,
            "window_rows": random_slots(batch, batch + 1) if has_windows and has_slots else None,
        }  # fmt: skip

    writes = ("pool", *["x"] * (project == "vllm"), *["windows"] * has_windows, *["parents"] * is_tree)
    return DecodeExample("decode", convolve, make, writes=writes, tolerance=tolerance_of(dtype))


@pytest.mark.parametrize(
    "strategy",
    [
        *(last_states, last_states_gradient, update_states, causal_conv1d),
        *(varlen_conv1d, batched_conv1d, conv1d_gradient, prefill, decode),
    ],
)
class TestProperties(PropertyRules):
    pass
