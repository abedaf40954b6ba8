"""The drop-ins' own conventions. With the filter `[100, 10, 1]`, a result's digits are the tokens that it read."""

from functools import partial

import pytest
import torch

from conv1d_varlen_states import precompile, varlen_conv1d
from conv1d_varlen_states.compat import causal_conv1d, sglang, vllm
from testkit.buffers import spread_past_int32
from testkit.examples import map_tensors, tensors_of, to_device
from testkit.mode_rules import REFUSAL
from testkit.offline import TARGETS
from testkit.runtime import count_plans, forget_plans


@pytest.fixture(autouse=True, params=["triton", "torch"])
def _each_backend(request, monkeypatch):
    if request.param == "torch":
        forget_plans()
        monkeypatch.setattr("conv1d_varlen_states._runtime.operation.uses_triton", lambda backend, device: False)


@pytest.fixture
def floats(place):
    return lambda values: place(torch.tensor(values, dtype=torch.float32))


@pytest.fixture
def ints(place):
    return lambda values: place(torch.tensor(values, dtype=torch.int32))


@pytest.fixture
def weight(floats):
    return floats([[100, 10, 1]])


@pytest.mark.core
def test_causal_conv1d_ids(floats, ints, weight):
    x, before = floats([[[1, 2, 3, 4, 5, 6]]]).requires_grad_(), floats([[[7, 8]]]).requires_grad_()
    out = causal_conv1d.causal_conv1d_fn(x, weight, None, ints([[3, 5, 3, -1, -1, 0]]), before)
    assert out.tolist() == [[[781, 2, 103, 0, 0, 6]]]
    out.sum().backward()
    assert (x.grad.tolist(), before.grad.tolist()) == ([[[101, 1, 1, 0, 0, 1]]], [[[100, 10]]])


@pytest.mark.parametrize(("seqlen", "along_tokens"), [(64, False), (400, True)])
def test_causal_conv1d_ids_are_packed_sequences(seqlen, along_tokens, place):
    x, weight = torch.randn(2, 8, seqlen).bfloat16(), place(torch.randn(8, 2)).requires_grad_()
    x = (place(x) if along_tokens else place(x.mT).mT).requires_grad_()
    ids = (torch.arange(seqlen) >= torch.tensor([[seqlen * 7 // 10], [1]])).int()
    ids[1, seqlen // 2 :] = -1
    out = causal_conv1d.causal_conv1d_fn(x, weight, seq_idx=place(ids), activation="swish")
    totals = place(torch.tensor([0, seqlen * 7 // 10, seqlen, seqlen + 1, seqlen * 3 // 2]))
    expected = varlen_conv1d(x.mT.flatten(0, 1), totals, weight, activation="silu").view(2, seqlen, 8).mT
    assert torch.equal(out, expected)
    assert out.stride() == x.stride()
    grad = torch.randn_like(out)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, (x, weight), grad) for each in (out, expected)), rtol=1e-4, atol=1e-3
    )


def test_causal_conv1d_final_states(floats, weight):
    x, states = floats([[[3]]]).requires_grad_(), floats([[[1, 2]]])
    out, final = causal_conv1d.causal_conv1d_fn(x, weight, initial_states=states, return_final_states=True)
    assert (out.tolist(), final.tolist(), final.stride(1)) == ([[[123]]], [[[2, 3]]], 1)
    assert torch.autograd.grad(out.sum() + 5 * final.sum(), x)[0].item() == 6
    out, final = causal_conv1d.causal_conv1d_fn(floats([[[4, 5, 6]]]), weight, None, None, states, True, states)
    assert (out.tolist(), states.tolist()) == ([[[124, 245, 456]]], [[[5, 6]]])
    assert final is states


def test_causal_conv1d_trains_with_one_buffer_of_states(floats, weight, device):
    states = floats([[[1, 2]]]).half()
    for token in (3, 4):
        x = floats([[[token]]]).half().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            out, final = causal_conv1d.causal_conv1d_fn(x, weight, None, None, states, True, states)
        (out.sum() + 5 * final.sum()).backward()
        assert (x.grad.item(), states.tolist()) == (6, [[[token - 1, token]]])


def test_causal_conv1d_update_shifts_the_whole_state(floats, ints, weight):
    state, x = floats([[[9, 9, 9]], [[1, 2, 3]]]), floats([[7], [4]])
    out = causal_conv1d.causal_conv1d_update(x, state, weight, conv_state_indices=ints([-1, 1]))
    assert (out.tolist(), state.tolist(), x.tolist()) == ([[0], [234]], [[[9, 9, 9]], [[2, 3, 4]]], [[7], [4]])


@pytest.mark.parametrize("module", [causal_conv1d, sglang])
@pytest.mark.parametrize("position", [7, -2])
def test_a_ring(module, position, floats, ints, weight):
    state, update = floats([[[3, 1, 2]]]), partial(module.causal_conv1d_update, weight=weight)
    assert update(floats([[4]]), state, cache_seqlens=ints([position])).tolist() == [[234]]
    assert state.tolist() == [[[3, 4, 2]]]
    assert update(floats([[[5, 6, 7, 8]]]), state, cache_seqlens=ints([position + 1])).tolist() == [
        [[345, 456, 567, 678]]
    ]
    assert state.tolist() == [[[6, 7, 8]]]


@pytest.mark.parametrize(("module", "from_slot_0"), [(vllm, [0, 1, 2]), (sglang, [126, 2, 6])])
def test_prefill_uses_the_first_columns(module, from_slot_0, floats, ints, weight):
    pool, x = floats([[[1, 2, 9]]] * 3), floats([[3, 4, 5, 6, 7]])
    batch = {"cache_indices": ints([2, 1, 0, -1, 1]), "has_initial_state": ints([1, 0, 1, 1]).bool()}
    out = module.causal_conv1d_fn(x, weight, None, pool, ints([0, 2, 3, 4, 5]), **batch, activation=False)
    assert out.tolist() == [[123, 234, 5, from_slot_0[0], 0]]
    assert pool[:, 0].tolist() == [[*from_slot_0[1:], 9], [0, 5, 9], [3, 4, 9]]


@pytest.mark.parametrize("update", [vllm.causal_conv1d_update, sglang.causal_conv1d_update])
def test_later_columns_of_a_16_bit_state_stay(update, place):
    pool, x = place(torch.arange(40.0).half().view(2, 4, 5)), place(torch.full((2, 4), -1.0).half())
    expected = torch.cat([pool[..., 1:2], x[..., None], pool[..., 2:]], 2)
    update(x, pool, place(torch.ones(4, 3)))
    assert torch.equal(pool, expected)


def test_vllm_overwrites_x_except_where_it_skips(floats, ints, weight):
    pool, x, slots = floats([[[1, 2, 9]]] * 2), floats([[7], [3]]), ints([[0, 1], [1, 0]])
    assert vllm.causal_conv1d_update(x, pool, weight, conv_state_indices=slots) is x
    assert (x.tolist(), pool[:, 0].tolist()) == ([[7], [123]], [[1, 2, 9], [2, 3, 9]])
    x, out = floats([[7], [4]]), floats([[5], [5]])
    assert vllm.causal_conv1d_update(x, pool, weight, conv_state_indices=slots, out=out) is out
    assert (x.tolist(), out.tolist()) == ([[7], [4]], [[5], [234]])
    out = vllm.causal_conv1d_update(x, pool.half(), weight, conv_state_indices=slots)
    assert (x.tolist(), out.tolist()) == ([[7], [4]], [[0], [344]])


def test_vllm_loses_no_gradient_in_place(floats, weight):
    x, pool = floats([[3]]), floats([[[1, 2]]])
    with pytest.raises(ValueError, match="x is overwritten and must not require grad"):
        vllm.causal_conv1d_update(x.clone().requires_grad_() * 1, pool, weight)
    out = vllm.causal_conv1d_update(x, pool, weight.requires_grad_())
    assert out.item() == 123
    with pytest.raises(RuntimeError, match=f"^a call to conv1d_varlen_states {REFUSAL}"):
        out.backward()


def test_vllm_drafts(floats, ints, weight):
    pool, x = floats([[[8, 1, 2, 9]]] * 4), floats([[3], [4], [5], [6], [7]])
    vllm.causal_conv1d_update(x, pool, weight, None, None, ints([1, 2, 3]), ints([2, 1, 3]), ints([0, 3, 3, 4, 5]), 3)
    assert x[:, 0].tolist() == [123, 234, 345, 296, 7]
    assert pool[1:, 0].tolist() == [[2, 3, 4, 5], [8, 1, 2, 9], [9, 6, 2, 9]]


def test_sglang_prefill_of_a_batch_and_without_states(floats, ints, weight):
    x, pool = floats([[[1, 2, 3]], [[4, 5, 6]]]), floats([[[7, 8]]] * 2)
    convolve = partial(sglang.causal_conv1d_fn, weight=weight, activation=None)
    assert convolve(x).tolist() == [[[1, 12, 123]], [[4, 45, 456]]]
    assert convolve(x[0], query_start_loc=ints([0, 1, 3])).tolist() == [[1, 2, 23]]
    out = convolve(
        x, conv_states=pool, cache_indices=ints([1, 0]), has_initial_state=ints([1, 1]).bool(), pad_slot_id=0
    )
    assert (out.tolist(), pool.tolist()) == ([[[781, 812, 123]], [[0, 0, 0]]], [[[7, 8]], [[2, 3]]])


def test_sglang_splits_the_result(place, ints):
    arguments = (
        place(torch.randn(40, 6)).T,
        place(torch.randn(6, 4)),
        None,
        place(torch.zeros(2, 6, 3)),
        ints([0, 3, 40]),
    )
    planes, out = (sglang.causal_conv1d_fn(*arguments, [3, 37], output_split_size=size) for size in (2, 0))
    assert planes.is_contiguous()
    assert torch.equal(planes, out.view(3, 2, 40).mT)


@pytest.mark.parametrize("overlapping", [False, True])
def test_sglang_windows(overlapping, floats, ints, weight):
    windows = floats([[[0] * 4]] * 2).unfold(2, 2, 1).transpose(1, 2) if overlapping else floats([[[[0, 0]]] * 3] * 2)
    pool, x = floats([[[8, 1, 2, 9]]] * 2), floats([[[3, 4, 5]]] * 2)
    out = sglang.causal_conv1d_update(
        x, pool, weight, None, None, None, ints([0, 1]), ints([2, 2]), windows, ints([1, 2])
    )
    assert (out.tolist(), pool.tolist()) == ([[[123, 234, 345]]] * 2, [[[2, 3, 4, 5]]] * 2)
    assert windows[:, :, 0].tolist() == [[[0, 0]] * 3, [[2, 3], [3, 4], [4, 5]]]


def test_sglang_windows_of_16_bits(place):
    pool, x, windows = (place(torch.randn(shape).half()) for shape in ((2, 12, 3), (2, 2, 12), (2, 2, 12, 3)))
    expected = torch.cat([pool, x.mT], 2).unfold(2, 3, 1)[:, :, 1:].transpose(1, 2)
    sglang.causal_conv1d_update(x.mT, pool, place(torch.ones(12, 4)), intermediate_conv_window=windows)
    assert torch.equal(windows, expected)


def test_sglang_tree(floats, ints, weight):
    """In the first row, token 0 has children 1 and 2, token 1 has 3, and token 2 has 4. The second has no good link."""
    pool, windows, parents = floats([[[1, 2]]] * 3), floats([[[[0, 0]]] * 5] * 3), ints([[9] * 5] * 3)
    tree = {
        "retrieve_next_token": ints([[1, 3, 4, -1, -1], [0, 1, 0, 5, 2**31 - 1], [1] * 5]),
        "retrieve_next_sibling": ints([[-1, 2, -1, -1, -1], [-7, 0, 2, 1, 99], [1] * 5]),
        "retrieve_parent_token": parents,
    }
    options = {"conv_state_indices": ints([0, 1, -1]), "intermediate_conv_window": windows}
    out = sglang.causal_conv1d_update(floats([[[3, 4, 5, 6, 7]]] * 3), pool, weight, **options, **tree)
    assert out[:, 0].tolist() == [[123, 234, 235, 346, 357], [123, 234, 235, 236, 237], [0] * 5]
    assert parents.tolist() == [[0, 0, 0, 1, 2], [0] * 5, [9] * 5]
    assert windows[0, :, 0].tolist() == [[2, 3], [3, 4], [3, 5], [4, 6], [5, 7]]
    assert pool[:, 0].tolist() == [[6, 7], [6, 7], [1, 2]]


def test_refusals_write_nothing(floats, ints, weight):
    pool, x, one, links = floats([[[1, 2, 3]]]), floats([[[4, 5, 6]]]), ints([1]), ints([[-1] * 3])
    windows = floats([[[[0, 0]]] * 3])
    for_vllm, for_sglang = (partial(each.causal_conv1d_update, x, pool, weight) for each in (vllm, sglang))
    prefill, packed = (x[0], weight, None, pool, ints([0, 3])), (x[0].T, pool, weight, None, None, ints([0]), one)
    for call, message in [
        (partial(for_vllm, num_accepted_tokens=one), "conv_state must have a state_len of at least 4 to keep 3 draft"),
        (partial(for_sglang, num_accept_tokens=one), "conv_state must have a state_len of at least 4 to keep 3 draft"),
        (
            partial(vllm.causal_conv1d_update, *packed, ints([0, 1]), 3),
            "conv_state must have a state_len of at least 4",
        ),
        (partial(vllm.causal_conv1d_update, *packed, ints([0, 1])), "max_query_len must be at least 0, got -1"),
        (partial(vllm.causal_conv1d_update, x, pool, weight[:, :1]), "widths 2 to 7, got 1"),
        (partial(vllm.causal_conv1d_fn, *prefill, one, pad_slot_id=1), "pad_slot_id must be negative or null_block_id"),
        (partial(vllm.causal_conv1d_fn, x, *prefill[1:]), r"x must have shape \[dim, tokens\]"),
        (partial(sglang.causal_conv1d_fn, *prefill, output_split_size=2), "output_split_size must divide"),
        (partial(sglang.causal_conv1d_fn, x, weight, cache_indices=one), "conv_states must be given"),
        (partial(sglang.causal_conv1d_fn, x.expand(2, 1, 3), weight, None, pool), "conv_states must have 2 slots"),
        (partial(for_sglang, num_accept_tokens=one[:0]), "num_accept_tokens must have an entry for each"),
        (partial(for_sglang, cache_seqlens=one, retrieve_next_token=links), "cache_seqlens must be None"),
        (partial(for_sglang, retrieve_next_token=links), "retrieve_next_sibling must be a torch.Tensor"),
        (partial(for_sglang, retrieve_parent_token=links), "retrieve_next_token must be a torch.Tensor"),
        (partial(for_sglang, intermediate_conv_window=windows[:, :2]), "must have a step for each of 3 tokens, got 2"),
        (partial(for_sglang, intermediate_conv_window=windows[:, :1].expand(1, 3, 1, 2)), "must not overlap itself"),
        (partial(for_sglang, intermediate_conv_window=windows[:, :1, :, :1].expand(1, 3, 1, 2)), "must not overlap"),
        (partial(for_sglang, intermediate_state_indices=[0]), "intermediate_state_indices must be a torch.Tensor"),
        (partial(causal_conv1d.causal_conv1d_fn, x, weight, None, links, None, True), "seq_idx must be None"),
        (partial(causal_conv1d.causal_conv1d_fn, x, weight, None, None, None, True, pool), "final_states_out must"),
        (partial(causal_conv1d.causal_conv1d_fn, x, weight, final_states_out=pool), "return_final_states must be True"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert (pool.tolist(), x.tolist()) == ([[[1, 2, 3]]], [[[4, 5, 6]]])


def decode_call(batch, **others):
    pool, slots = torch.randn(50, 8, 5), torch.randperm(50)[:batch].int()
    return {"x": torch.randn(batch, 3, 8).mT, "conv_state": pool, "conv_state_indices": slots} | others


def prefill_call(batch):
    sequences = {"query_start_loc": 3 * torch.arange(batch + 1), "cache_indices": torch.randperm(50)[:batch]}
    return {"x": torch.randn(3 * batch, 8).T, "bias": None, "conv_states": torch.randn(50, 8, 3)} | sequences


def tree_call(batch):
    links = {
        f"retrieve_{name}": torch.randint(3, (batch, 3)) for name in ("next_token", "next_sibling", "parent_token")
    }
    return decode_call(batch, intermediate_conv_window=torch.randn(50, 3, 8, 3), **links)


def batch_call(batch):
    return {"x": torch.randn(2, 8, batch), "initial_states": torch.randn(2, 8, 3), "return_final_states": True}


CALLS = {
    "causal_conv1d fn": (causal_conv1d.causal_conv1d_fn, batch_call),
    "causal_conv1d update": (
        causal_conv1d.causal_conv1d_update,
        lambda n: decode_call(n, cache_seqlens=torch.arange(n)),
    ),
    "vllm fn": (vllm.causal_conv1d_fn, prefill_call),
    "vllm update": (vllm.causal_conv1d_update, lambda n: decode_call(n, num_accepted_tokens=torch.full((n,), 2))),
    "sglang fn": (sglang.causal_conv1d_fn, lambda n: prefill_call(n) | {"output_split_size": 4}),
    "sglang update": (sglang.causal_conv1d_update, tree_call),
}


@pytest.mark.large
@pytest.mark.parametrize("_each_backend", ["triton"], indirect=True)
@pytest.mark.parametrize("case", ["ids", "tree"])
def test_offsets_past_int32(case, device):
    """For the tensors that only the drop-ins take."""
    if case == "ids":
        function, ids = causal_conv1d.causal_conv1d_fn, torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]])
        call = spread = {"x": torch.randn(3, 8, 4), "seq_idx": ids.int()}
    else:
        function, rows = sglang.causal_conv1d_update, torch.tensor([0, 2, 1]).int()
        spread = {
            "x": torch.randn(3, 8, 3).half(),
            "intermediate_conv_window": torch.randn(3, 3, 8, 3).half(),
            "retrieve_next_token": torch.tensor([[1, 2, -1], [1, -1, -1], [1, 2, -1]]).int(),
            "retrieve_parent_token": torch.full((3, 3), 9).int(),
        }
        call = spread | {"conv_state": torch.randn(3, 8, 3).half(), "intermediate_state_indices": rows}
        call["retrieve_next_sibling"] = torch.tensor([[-1, 2, -1]] * 3).int()
    call = call | {"weight": torch.randn(8, 4)}
    plain = to_device(call, device)
    expected = function(**plain)
    for name, tensor in spread.items():
        for axis in range(tensor.ndim):
            moved = to_device(call, device) | {name: spread_past_int32(tensor, axis, device)}
            torch.testing.assert_close((function(**moved), moved), (expected, plain), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize(("option", "value"), [("cache_seqlens", 0), ("num_accept_tokens", 3)])
def test_columns_past_int32(option, value, floats, ints, weight, device):
    state = spread_past_int32(torch.tensor([[[1.0, 2, 3, 4]]]).half(), 2, device)
    assert sglang.causal_conv1d_update(floats([[9]]), state, weight, **{option: ints([value])}).item() == 349


@pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("_each_backend", ["triton"], indirect=True)
class TestServing:
    def test_torch_compile(self, function, make, device, trace):
        compiled = trace(function)
        for batch in (5, 9):
            call = make(batch) | {"weight": torch.randn(8, 4), "activation": "silu"}
            eager, traced = to_device(call, device), to_device(call, device)
            torch.testing.assert_close(compiled(**traced), function(**eager))
            torch.testing.assert_close(tensors_of(traced), tensors_of(eager))

    @pytest.mark.gpu
    @pytest.mark.allocator
    def test_cuda_graph(self, function, make, device):
        static, eager = (to_device(make(7) | {"weight": torch.randn(8, 4)}, device) for _ in range(2))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function(**static)
        map_tensors(static, lambda name, tensor: tensor.copy_(eager[name]))
        graph.replay()
        torch.testing.assert_close((result, tensors_of(static)), (function(**eager), tensors_of(eager)), rtol=0, atol=0)

    @pytest.mark.compiler
    def test_after_precompile_smaller_calls_need_no_plan(self, function, make, offline):
        driver, weight = offline(compiling=False), torch.randn(8, 4)
        precompile(function, **make(40), weight=weight)
        plans = count_plans()
        for batch in range(1, 41):
            function(**make(batch), weight=weight)
        assert len(driver.launches) >= 40
        assert count_plans() == plans

    @pytest.mark.compiler
    @pytest.mark.parametrize("target", TARGETS)
    def test_compiles(self, function, make, target, offline):
        driver = offline(target)
        function(**make(5), weight=torch.randn(8, 4))
        assert len(driver.launches) == 1 + (make is batch_call)  # the final states take one more
