"""DeepGEMM's and vLLM's calls for index logits."""

import pytest
import torch

import nsa_index_cache
from nsa_index_cache.compat import deep_gemm, vllm
from testkit.buffers import Footprint
from testkit.examples import map_tensors, replace, tensors_of, to_device
from testkit.runtime import count_plans

FP8 = torch.float8_e4m3fn
TOKENS = 128


def small_integers(*shape):
    """Every GPU sums their products exactly."""
    return torch.randint(-2, 3, shape).float()


def logits_of(q, weights, keys, scales, starts, ends):
    """A column for each key."""
    logits = torch.einsum("mh,mhn->mn", weights, (q.float() @ keys.float().T).relu()) * scales
    key = torch.arange(len(keys))
    return logits.where((key >= starts[:, None]) & (key < ends[:, None]), -torch.inf)


def packed_call(function, size, width=None):
    """Arguments by that function's names, and the result with -inf wherever it may be unspecified."""
    q, weights = small_integers(size, 3, 128).to(FP8), small_integers(size, 3)
    kv = small_integers(20 * size, 128).to(FP8), small_integers(20 * size)
    starts = torch.arange(size, dtype=torch.int32) // 3 * 21
    ends = starts + torch.randint(1, 21, (size,), dtype=torch.int32)
    logits, arguments = logits_of(q, weights, *kv, starts, ends), {"kv": kv, "weights": weights}
    if width:
        logits = torch.stack([row.roll(-start)[:width] for row, start in zip(logits, starts.tolist(), strict=True)])
        arguments["max_seqlen_k"] = width
    if function is deep_gemm.fp8_mqa_logits:
        return arguments | {"q": q, "cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}, logits
    return arguments | {"q": (q, None), "cu_seqlen_ks": starts, "cu_seqlen_ke": ends}, logits


def paged_call(function, size, next_n):
    q, weights = small_integers(size, next_n, 3, 128).to(FP8), small_integers(size * next_n, 3)
    keys, scales = small_integers(2 * TOKENS, 128).to(FP8), small_integers(2 * TOKENS)
    cache = torch.cat([keys.view(torch.uint8).view(4, -1), scales.view(torch.uint8).view(4, -1)], 1).view(4, 64, 1, 132)
    table, lengths = torch.randint(4, (size, 2)).int(), torch.randint(TOKENS - 9, (size, next_n)).int()
    slots = (table[:, :, None] * 64 + torch.arange(64)).flatten(1)
    rows = zip(q, weights.view(size, next_n, 3), keys.float()[slots], scales[slots], lengths * 0, lengths, strict=True)
    logits = torch.cat([logits_of(*row) for row in rows])[:, :-9]
    arguments = {"kv_cache": cache, "weights": weights, "context_lens": lengths}
    if function is deep_gemm.fp8_paged_mqa_logits:
        schedule = deep_gemm.get_paged_mqa_logits_metadata(context_lens=lengths, block_kv=64, num_sms=132)
        return arguments | {"q": q, "block_table": table, "schedule_meta": schedule, "max_context_len": 119}, logits
    schedule = vllm.get_paged_mqa_logits_metadata(context_lens=lengths, block_size=64, num_sms=132)
    return arguments | {
        "q": (q, None),
        "block_tables": table,
        "schedule_metadata": schedule,
        "max_model_len": 119,
    }, logits


CALLS = {
    "deep_gemm": (deep_gemm.fp8_mqa_logits, packed_call, None),
    "deep_gemm compressed": (deep_gemm.fp8_mqa_logits, packed_call, 20),
    "deep_gemm paged": (deep_gemm.fp8_paged_mqa_logits, paged_call, 1),
    "vllm": (vllm.fp8_fp4_mqa_logits, packed_call, 20),
    "vllm paged": (vllm.fp8_fp4_paged_mqa_logits, paged_call, 3),
}


def drop_in(name, size=5):
    function, make, option = CALLS[name]
    return function, *make(function, size, option)


def assert_logits(logits, expected):
    assert (logits.shape, logits.dtype) == (expected.shape, torch.float32)
    assert (logits.stride(0) % 256, logits.stride(1)) == (0, 1)
    assert torch.equal(logits.cpu()[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("name", CALLS)
def test_results(name, place):
    function, arguments, expected = drop_in(name)
    assert_logits(function(**map_tensors(arguments, lambda name, tensor: place(tensor))), expected)


@pytest.mark.parametrize("name", CALLS)
def test_torch_compile(name, device, trace):
    compiled = trace(CALLS[name][0])
    for size in (5, 14):
        _, arguments, expected = drop_in(name, size)
        assert_logits(compiled(**to_device(arguments, device)), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("deep_gemm", {}), ("deep_gemm compressed", {}), ("deep_gemm paged", {"clean_logits": True})],
)
def test_clean_logits(name, options, device):
    function, arguments, expected = drop_in(name)
    assert torch.equal(function(**to_device(arguments, device), **options).cpu(), expected)


def test_vllm_has_no_form_with_a_column_for_each_key(device):
    function, arguments, _ = drop_in("vllm")
    assert function(**to_device(arguments, device) | {"max_seqlen_k": 0}).shape == (5, 0)


@pytest.mark.parametrize("module", [deep_gemm, vllm])
def test_the_schedule_has_deep_gemms_shape(module, device):
    lengths = torch.ones(3, 1, dtype=torch.int32, device=device)
    schedule = module.get_paged_mqa_logits_metadata(lengths, 64, 132, indices=lengths[:, 0])
    assert (schedule.shape, schedule.dtype, schedule.device) == ((133, 2), torch.int32, device)
    with pytest.raises(ValueError, match=r"block_(kv|size) must be at least 1"):
        module.get_paged_mqa_logits_metadata(lengths, 0, 132)


@pytest.mark.parametrize("name", ["deep_gemm", "vllm paged"])
def test_no_gradient_is_lost_silently(name, device):
    function, arguments, _ = drop_in(name)
    arguments = to_device(arguments, device)
    arguments["weights"].requires_grad_()
    with pytest.raises(RuntimeError, match="cannot give this gradient"):
        function(**arguments).sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_refusals_name_the_callers_argument(name, device):
    function, arguments, _ = drop_in(name)
    arguments = to_device(arguments, device)
    faults = [(each, replace(arguments, each, tensor.double())) for each, tensor in tensors_of(arguments).items()]
    faults += [(each, arguments | {each: "1"}) for each in arguments]
    for each, bad in faults:
        if not each.startswith("schedule"):
            with pytest.raises(TypeError) as refusal:
                function(**bad)
            assert str(refusal.value).startswith(f"{each} must")


@pytest.mark.parametrize(
    ("name", "changed", "change", "message"),
    [
        ("vllm", "logits_dtype", lambda _: torch.bfloat16, "logits_dtype must be torch.float32, got torch.bfloat16"),
        ("vllm paged", "logits_dtype", lambda _: torch.bfloat16, "logits_dtype must be torch.float32"),
        ("vllm", "q", lambda q: (q[0], torch.ones(5, 3).int()), r"q\[1\] must be None, since MX scales and fp4"),
        ("vllm paged", "q", lambda q: (q[0], torch.ones(5, 3, 3).int()), r"q\[1\] must be None"),
        ("vllm", "q", lambda q: (q[0].view(torch.int8), None), r"q\[0\] must be torch.float8_e4m3fn"),
        ("vllm", "kv", lambda kv: (kv[0], kv[1].int()), r"kv\[1\] must be torch.float32, got torch.int32"),
        ("vllm paged", "kv_cache", lambda cache: cache[..., :68], "kv_cache must have shape"),
        ("vllm paged", "context_lens", lambda lengths: lengths[:, -1], r"context_lens must have shape \[5, 3\]"),
        ("vllm paged", "block_tables", lambda table: table[1:], r"block_tables must have shape \[5, pages\]"),
        ("vllm paged", "max_model_len", lambda _: -1, "max_model_len must be at least 0"),
        ("deep_gemm paged", "indices", lambda _: torch.zeros(4).int(), r"indices must have shape \[5\]"),
        ("deep_gemm", "clean_logits", lambda _: 1, "clean_logits must be True or False"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, changed, change, message):
    function, arguments, _ = drop_in(name)
    with pytest.raises((TypeError, ValueError), match=message):
        function(**arguments | {changed: change(arguments.get(changed))})


@pytest.mark.compiler
@pytest.mark.parametrize("name", CALLS)
def test_after_precompile_a_call_is_one_launch_and_no_other_work(name, offline):
    driver, (function, largest, _) = offline(compiling=False), drop_in(name, 200)
    nsa_index_cache.precompile(function, **largest)
    plans, driver.looked_up = count_plans(), []
    for size in (1, 2, 3, 16, 199):
        _, arguments, _ = drop_in(name, size)
        with Footprint() as made:
            logits = function(**arguments)
        assert made.total == len(logits) * logits.stride(0)  # PyTorch made nothing but the result
    assert (count_plans(), driver.looked_up, len(driver.launches)) == (plans, [], 5)


@pytest.mark.gpu
@pytest.mark.allocator
@pytest.mark.parametrize("name", CALLS)
def test_cuda_graph_replays_with_new_values(name, device):
    function, static, _ = drop_in(name)
    static, graph = to_device(static, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = function(**static)
    _, arguments, expected = drop_in(name)
    for each, tensor in tensors_of(arguments).items():
        tensors_of(static)[each].copy_(tensor)
    graph.replay()
    assert_logits(logits, expected)
